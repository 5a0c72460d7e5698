"""Real servers for the `--endpoint` commands. Each serves SmolLM2-135M under the name `smol`."""

import pytest

from testkit.families import trl_template
from testkit.llama_server import convert, llama_server


@pytest.fixture(scope="session")
def gguf_file(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("gguf") / "smol.gguf")


@pytest.fixture(scope="session")
def plain(gguf_file):
    """The model's own template, which has no place for tools."""
    with llama_server(gguf_file, "--ctx-size", 8192) as url:
        yield url


@pytest.fixture(scope="session")
def thinking(gguf_file):
    """Qwen3-Thinking's template. It opens a thought, which this model does not know to close."""
    (template := gguf_file.with_name("thinking.jinja")).write_text(
        trl_template("qwen3_thinking_2507")
    )
    with llama_server(gguf_file, "--ctx-size", 8192, "--chat-template-file", template) as url:
        yield url


@pytest.fixture(scope="session")
def small(gguf_file):
    """A context of 256 tokens."""
    with llama_server(gguf_file, "--ctx-size", 256) as url:
        yield url


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
