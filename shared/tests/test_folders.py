from offprints.shared.io.folders import files_under


def test_links_are_followed_once_and_system_files_are_left_out(tmp_path):
    for name in ("data/b/2", "data/a", "data/.git/x", "data/__MACOSX/x", "data/Thumbs.db", "far/3"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "data/link").symlink_to(tmp_path / "far")
    (tmp_path / "data/b/loop").symlink_to(tmp_path / "data")
    found = [path.relative_to(tmp_path).as_posix() for path in files_under(tmp_path / "data")]
    assert found == ["data/a", "data/b/2", "data/link/3"]
