import pytest

from offprints.shared import progress


def test_a_log_file_gets_a_line_a_minute_and_no_bar(monkeypatch, capsys):
    with progress.tracker("Scoring") as update:
        start = progress.time.monotonic()
        for done, seconds in enumerate([10, 70, 80, 140], 1):
            monkeypatch.setattr(progress.time, "monotonic", lambda now=start + seconds: now)
            update(done, 4)
    out, err = capsys.readouterr()
    assert (out, err.split()) == ("", ["Scoring:", "2", "of", "4", "Scoring:", "4", "of", "4"])


@pytest.mark.parametrize("resumes", [False, True])
def test_an_interrupt_says_that_work_is_saved_only_if_it_is(resumes):
    with pytest.raises(KeyboardInterrupt) as stop, progress.stages(resumes=resumes) as update:
        update("first", 1, 2)
        update("second", 1, 2)
        raise KeyboardInterrupt
    assert ("saved" in str(stop.value)) == resumes
