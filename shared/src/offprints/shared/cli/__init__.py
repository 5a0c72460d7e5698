"""What every command does the same way: flags, errors, exit codes and reports."""
