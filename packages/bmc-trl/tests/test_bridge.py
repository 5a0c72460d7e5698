import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from datasets import Dataset, DatasetDict

from offprints.bmc_trl import EndpointEditor, LocalEditor, bridge, from_corrections
from offprints.bmc_trl._method.edit_checks import same_last_number
from offprints.shared import lm
from offprints.shared.lm.chat import Reply
from testkit.servers import chat_stub, completion, failure
from testkit.tiny import tiny_model, tiny_tokenizer

PAIR = {
    "prompt": "How many legs has a spider?",
    "chosen": " Eight, as all arachnids do.",
    "rejected": " A spider has six legs in all.\n",
}
EDIT = "A spider has eight legs in all."


def sums(count):
    return [
        {"prompt": f"{n} + 1?", "chosen": f" That makes {n + 1}.", "rejected": f" The sum is {n}."}
        for n in range(count)
    ]


class Adder:
    """Repairs `sums`, and notes what it was asked. Like a server's, its state cannot be hashed."""

    def __init__(self, fails=lambda n: None):
        self._state = SimpleNamespace(asked=[], fails=fails)

    @property
    def asked(self):
        return self._state.asked

    def __call__(self, prompt, chosen, rejected):
        n = int(prompt.split()[0])
        if error := self._state.fails(n):
            raise error
        self.asked.append(n)
        return f"The sum is {n + 1}."


def test_the_edit_takes_the_chosen_answers_place_with_the_rejected_ones_spaces():
    (row,) = bridge(Dataset.from_list([{**PAIR, "id": 7}]), lambda _: f"\n{EDIT} ")
    added = {"original_chosen": PAIR["chosen"], "bridge_status": "edited"}
    assert row == {**PAIR, "id": 7, "chosen": f" {EDIT}\n", **added}


def test_a_function_gets_the_instruction_or_the_three_texts():
    seen = []
    bridge([PAIR], lambda *texts: seen.append(texts), template="{rejected}|{{x}}|{chosen}")
    bridge([PAIR], lambda prompt, chosen, rejected: seen.append((prompt, chosen, rejected)))
    bridge([PAIR], seen.append)
    texts = tuple(text.strip() for text in PAIR.values())
    assert seen[:2] == [(f"{texts[2]}|{{x}}|{texts[1]}",), texts]
    assert all(text in seen[2] for text in texts)


def turn(role, content):
    return [{"role": role, "content": content}]


QUESTION = turn("user", PAIR["prompt"])
RIGHT, WRONG, REPAIRED = (
    turn("assistant", t.strip()) for t in (PAIR["chosen"], PAIR["rejected"], EDIT)
)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": QUESTION, "chosen": RIGHT, "rejected": WRONG}, REPAIRED),
        ({"chosen": QUESTION + RIGHT, "rejected": QUESTION + WRONG}, QUESTION + REPAIRED),
        ({**PAIR, "chosen": QUESTION + RIGHT, "rejected": QUESTION + WRONG}, QUESTION + REPAIRED),
        (
            {side: PAIR["prompt"] + PAIR[side] for side in ("chosen", "rejected")},
            f"{PAIR['prompt']} {EDIT}\n",
        ),
    ],
)
def test_conversations_and_implicit_prompts_keep_all_but_the_answer(row, expected):
    def editor(prompt, chosen, rejected):
        assert prompt.count(PAIR["prompt"]) == 1
        assert (chosen, rejected) == (PAIR["chosen"].strip(), PAIR["rejected"].strip())
        return EDIT

    assert bridge([row], editor)[0]["chosen"] == expected


def test_answers_that_differ_in_several_turns_are_left_alone():
    row = {
        "prompt": QUESTION,
        "chosen": RIGHT + QUESTION + RIGHT,
        "rejected": WRONG + QUESTION + WRONG,
    }
    (found,) = bridge([row], lambda _: pytest.fail("asked"))
    assert (found["bridge_status"], found["chosen"]) == ("unsupported", row["chosen"])


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (" \n", "empty"),
        (None, "empty"),
        ("A spider has  six legs in all.", "unchanged"),
        ("Eight, as all arachnids do.", "copied"),
        ("I'm sorry, but no.", "refusal"),
        (f"Sure! {EDIT}", "preamble"),
        (f"Here is the repaired draft:\n{EDIT}", "preamble"),
        (f"**Revised answer:** {EDIT}", "preamble"),
        (f"{EDIT}\n\n(I changed one word.)", "preamble"),
        (f"<draft>{EDIT}</draft>", "preamble"),
        (f"```\n{EDIT}\n```", "preamble"),
        ("Spiders belong to the arachnids, and those walk on eight legs.", "too_far"),
        ("I can't fulfill this request.", "refusal"),
        ("Unfortunately, I will not help with that.", "refusal"),
        (f"I apologize for the error. {EDIT}", "preamble"),
        (f"<think>{EDIT}", "empty"),
        (f"<answer>{EDIT}</answer>", "preamble"),
        (f'"{EDIT}"', "preamble"),
        (f"Draft: {EDIT}", "preamble"),
        (f"A better version:\n\n{EDIT}", "preamble"),
        (f"{EDIT} (no changes needed)", "preamble"),
        (f"{EDIT}\n\nLet me know if that helps!", "preamble"),
        ("A spider has ten legs in all.", "wrong"),
    ],
)
def test_a_failed_edit_is_named_and_keeps_the_original_pair(reply, status, caplog):
    (row,) = bridge([PAIR], lambda _: reply, verifier=lambda row, edit: "eight" in edit)
    assert row == {**PAIR, "original_chosen": PAIR["chosen"], "bridge_status": status}
    assert f"1 {status}" in caplog.text


@pytest.mark.parametrize(
    ("opening", "thought"), [("Sure! ", ""), ("I'm sorry. ", ""), ("", "<think>6?</think>")]
)
def test_the_answers_own_opening_and_a_models_thoughts_are_no_preamble(opening, thought):
    pair = {**PAIR, "rejected": opening + PAIR["rejected"].strip()}
    assert bridge([pair], lambda _: thought + opening + EDIT)[0]["chosen"] == opening + EDIT


@pytest.mark.parametrize(
    ("edit", "chosen", "expected"),
    [
        ("so $1,200.", "#### 1200", True),
        ("12.50", "3, or 12.5", True),
        ("it is .5", "0.5", True),
        ("10-3", "3", True),
        ("it is -3", "3", False),
        ("3 then 4", "3", False),
        ("none", "3", False),
        ("none", "none either", False),
        ("1/4", "3/4", False),
        ("0.75", "\\frac{3}{4}", True),
        ("−5", "5", False),
        ("-$5", "-5", True),
    ],
)
def test_the_maths_verifier_compares_last_numbers(edit, chosen, expected):
    assert same_last_number({"chosen": chosen}, edit) is expected


def test_another_text_is_no_edit_however_long_the_chosen_answer():
    pair = {**PAIR, "chosen": "Eight. " * 40, "rejected": "A spider walks on six legs, as ants do."}
    assert bridge([pair], lambda _: "Paris lies in France.")[0]["bridge_status"] == "too_far"


def test_answers_that_think_keep_their_thoughts():
    pair = {**PAIR, "rejected": "<think>3 pairs</think> Six."}
    edit = "<think>4 pairs</think> Eight."
    assert bridge([pair], lambda _: edit)[0]["chosen"] == edit
    assert bridge([pair], lambda _: pair["rejected"])[0]["bridge_status"] == "unchanged"


def test_a_pairs_thought_is_not_confused_with_a_served_editors():
    pair = {**PAIR, "rejected": "<think>3 pairs</think> Six."}

    def repair(asked):
        draft = asked["messages"][0]["content"].replace("3", "4").replace("Six", "Eight")
        return completion(f"<think>It is 8.</think>{draft}")

    with chat_stub(repair) as (url, _):
        (row,) = bridge([pair], EndpointEditor(url, "m"), template="{rejected}")
    assert row["chosen"] == "<think>4 pairs</think> Eight."


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (failure(400, "exceeds the context size"), "too_long"),
        (completion(EDIT, "content_filter"), "refusal"),
        (completion(None, "length", reasoning_content=EDIT), "cut_off"),
    ],
)
def test_a_reply_that_is_no_answer_is_no_edit(answer, status, caplog):
    with chat_stub([answer]) as (url, _):
        assert bridge([PAIR], EndpointEditor(url, "m"))[0]["bridge_status"] == status
    assert "1 of 1 replies are no answer" in caplog.text


def test_only_the_default_temperature_gives_way():
    def script(asked):
        refusal = failure(400, "Only the default temperature is supported.")
        return refusal if "temperature" in asked else completion(EDIT)

    with chat_stub(script) as (url, _):
        assert bridge([PAIR], EndpointEditor(url, "m"))[0]["bridge_status"] == "edited"
        with pytest.raises(ValueError, match="default temperature"):
            bridge([PAIR], EndpointEditor(url, "m", temperature=0))


def test_an_implicit_prompt_does_not_end_in_mid_sentence():
    opening = "Human: Legs?\nAssistant: A spider has "
    row = {
        "chosen": f"{opening}eight, as all arachnids do.",
        "rejected": f"{opening}six legs in all.",
    }
    assert bridge([row], lambda _: EDIT)[0]["chosen"] == f"Human: Legs?\nAssistant: {EDIT}"


def test_other_columns_keep_their_types_and_values():
    labelled = Dataset.from_list([{**PAIR, "topic": "animals"}]).class_encode_column("topic")
    assert bridge(labelled, lambda _: EDIT).features["topic"] == labelled.features["topic"]
    assert list(bridge([PAIR, {**PAIR, "id": 1}], lambda _: EDIT)["id"]) == [None, 1]


def test_more_room_asks_again_only_for_what_was_cut_off(tmp_path):
    script = [completion("The sum is 1."), *[completion("The", "length")] * 2]
    script.append(completion("The sum is 2."))
    with chat_stub(script) as (url, seen):
        for limit, last in ((5, "cut_off"), (5, "cut_off"), (9, "edited")):
            editor = EndpointEditor(url, "m", max_new_tokens=limit)
            statuses = bridge(sums(2), editor, cache=tmp_path, workers=1, editor_name="v1")
            assert list(statuses["bridge_status"]) == ["edited", last]
    assert len(seen) == 4


def test_a_larger_fraction_pays_only_for_its_further_rows(tmp_path):
    rows, editor = sums(20), Adder()
    statuses = bridge(rows, editor, fraction=0.2, cache=tmp_path, editor_name="v1")["bridge_status"]
    assert Counter(statuses) == {"edited": 4, "skipped": 16}
    assert list(bridge(rows, Adder(), fraction=0.2, seed=1)["bridge_status"]) != list(statuses)
    bridge(rows[::-1], editor, fraction=0.5, cache=tmp_path, editor_name="v1")
    assert len(editor.asked) == len(set(editor.asked)) == 10


def test_a_repeated_pair_is_asked_once():
    editor = Adder()
    assert set(bridge(sums(2) * 3, editor)["bridge_status"]) == {"edited"}
    assert editor.asked == [0, 1]


@pytest.mark.parametrize("workers", [1, 3])
def test_an_interrupted_run_repeats_no_finished_edit(tmp_path, workers):
    first, second = Adder(lambda n: KeyboardInterrupt() if n == 9 else None), Adder()
    with pytest.raises(KeyboardInterrupt):
        bridge(sums(40), first, cache=tmp_path, workers=workers)
    resumed = bridge(sums(40), second, cache=tmp_path, workers=workers)
    assert set(first.asked) >= set(range(9))
    assert sorted(first.asked + second.asked) == list(range(40))
    assert resumed.to_list() == bridge(sums(40), Adder()).to_list()


def test_the_cache_tells_editors_and_templates_apart_but_not_verifiers(tmp_path):
    editor = Adder()
    bridge(sums(1), editor, cache=tmp_path, editor_name="v1")
    strict = bridge(sums(1), editor, cache=tmp_path, editor_name="v1", verifier=lambda *_: False)
    assert (strict[0]["bridge_status"], len(editor.asked)) == ("wrong", 1)
    bridge(sums(1), editor, cache=tmp_path, editor_name="another")
    bridge(sums(1), editor, cache=tmp_path, editor_name="v1", template="Fix {rejected}")
    assert len(editor.asked) == 3


def test_workers_run_at_once():
    barrier = threading.Barrier(3, timeout=30)
    editor = Adder(lambda _: barrier.wait() and None)
    assert set(bridge(sums(6), editor, workers=3)["bridge_status"]) == {"edited"}


def test_a_stray_error_costs_one_row_which_is_asked_again(tmp_path, caplog):
    flaky = Adder(lambda n: TimeoutError("slow") if n % 2 else None)
    assert list(bridge(sums(12), flaky, cache=tmp_path)["bridge_status"]) == ["edited", "error"] * 6
    assert caplog.text.count("TimeoutError: slow") == 1
    assert list(bridge(sums(12), flaky, cache=tmp_path)["bridge_status"]) == ["edited", "error"] * 6
    editor = Adder()
    bridge(sums(12), editor, cache=tmp_path)
    assert editor.asked == [1, 3, 5, 7, 9, 11]


@pytest.mark.parametrize(("rows", "expected"), [(100, 5), (2, 2)])
def test_a_broken_editor_stops_the_run(rows, expected):
    calls = []
    with pytest.raises(ValueError, match=r"keeps failing \(KeyError"):
        bridge(sums(rows), Adder(lambda n: calls.append(n) or KeyError("x")))
    assert len(calls) == expected


def test_an_endpoints_retries_cut_offs_and_errors_are_counted(tmp_path):
    script = [failure(429), completion("The sum is 1."), completion("The su", "length")]
    script += [failure(500), failure(500), completion("The sum is 4.")]
    script += [completion("The sum is 2."), completion("The sum is 3.")]
    with chat_stub(script) as (url, seen):
        options = {"editor": EndpointEditor(url, "m", retries=1), "cache": tmp_path, "workers": 1}
        statuses = bridge(sums(4), **options)["bridge_status"]
        assert list(statuses) == ["edited", "cut_off", "error", "edited"]
        assert bridge(sums(4), **options)[2]["chosen"] == " The sum is 3."
    assert len(seen) == 8


def test_a_local_model_is_asked_in_batches_and_only_loaded_if_needed(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    sizes, ask = [], lm.LocalChat.ask_all
    monkeypatch.setattr(
        lm.LocalChat, "ask_all", lambda *a, **k: sizes.append(len(a[1])) or ask(*a, **k)
    )

    def run():
        editor = LocalEditor(tmp_path / "model", max_new_tokens=1, batch_size=2)
        return bridge(sums(3), editor, cache=tmp_path / "cache").to_list()

    first = run()
    assert (sizes, {row["bridge_status"] for row in first}) == ([2, 1], {"cut_off"})
    monkeypatch.setattr(
        lm.LocalChat, "ask_all", lambda *a, **_: sizes.append(1) or [Reply(EDIT)] * len(a[1])
    )
    whole = run()
    assert whole != first  # What was cut off is asked again.
    with monkeypatch.context() as patch:
        patch.setattr(lm.Checkpoint, "load", None)
        assert run() == whole and len(sizes) == 4
    tiny_model(seed=1).save_pretrained(tmp_path / "model")
    assert run() == whole and len(sizes) == 6


def test_a_model_in_memory_is_known_by_its_weights_template_and_seed(tmp_path, monkeypatch):
    calls, model, tokenizer = [], tiny_model(), tiny_tokenizer()
    monkeypatch.setattr(lm.LocalChat, "ask_all", lambda *_, **__: calls.append(1) or [Reply(EDIT)])
    editor = LocalEditor(model, tokenizer, temperature=1)

    def is_asked(editor, **options):
        calls.clear()
        bridge([PAIR], editor, cache=tmp_path, **options)
        return bool(calls)

    assert is_asked(editor) and not is_asked(LocalEditor(tiny_model(), tokenizer, temperature=1))
    assert is_asked(LocalEditor(tiny_model(seed=1), tokenizer, temperature=1))
    assert is_asked(editor, seed=1)
    assert is_asked(LocalEditor(model, tokenizer, temperature=1, system="be brief"))
    with pytest.raises(ValueError, match="keeps its `device`"):
        LocalEditor(model, tokenizer, dtype="bfloat16")
    model.lm_head.weight.data[-1, -1] += 1
    assert is_asked(editor)
    tokenizer.chat_template += " "
    assert is_asked(editor) and not is_asked(editor)


def test_a_function_is_known_by_its_code_and_what_it_closes_over(tmp_path):
    def replacing(word):
        return lambda prompt, chosen, rejected: rejected.replace("six", word)

    for word in ("ten", "eight"):
        assert (
            word in bridge([PAIR], replacing(word), cache=tmp_path, editor_name="v1")[0]["chosen"]
        )


@pytest.mark.parametrize(("name", "second"), [(None, "eight"), ("v1", "ten")])
def test_a_finished_run_asks_a_server_again_unless_its_version_is_named(tmp_path, name, second):
    options = {"cache": tmp_path, "editor_name": name}
    script = [completion(EDIT.replace("eight", "ten")), completion(EDIT)]
    with chat_stub(script) as (url, _), chat_stub([completion(EDIT)]) as (other, _):
        edits = [bridge([PAIR], EndpointEditor(at, "m"), **options) for at in (url, url, other)]
    assert [rows[0]["chosen"].split()[3] for rows in edits] == ["ten", second, "eight"]


def test_an_empty_reply_is_asked_again(tmp_path):
    with chat_stub([completion(" "), completion(EDIT)]) as (url, _):
        for status in ("empty", "edited"):
            rows = bridge([PAIR], EndpointEditor(url, "m"), cache=tmp_path, editor_name="v1")
            assert rows[0]["bridge_status"] == status


def test_corrections_are_pairs_without_an_editor(caplog):
    rows = [
        {"prompt": "Say hello.", "draft": " Helo.", "final": "Hello.\n", "id": 0},
        {"prompt": "Say bye.", "draft": " Bye.", "final": "Bye.", "id": 1},
        {"prompt": "Say no.", "draft": " No.", "final": " ", "id": 2},
    ]
    (pair,) = from_corrections(rows, original="draft", corrected="final")
    assert pair == {"prompt": "Say hello.", "chosen": " Hello.", "rejected": " Helo.", "id": 0}
    assert "changes nothing: 2" in caplog.text
    with pytest.raises(ValueError, match="row 0: there is no column 'original'"):
        from_corrections(rows)


def test_corrections_keep_a_gold_answer_and_need_a_prompt():
    (pair,) = from_corrections([{**PAIR, "corrected": EDIT}], original="rejected")
    assert (pair["chosen"], pair["original_chosen"]) == (f" {EDIT}\n", PAIR["chosen"])
    with pytest.raises(ValueError, match="no column 'prompt'"):
        from_corrections([{"original": "The dog bells.", "corrected": "The dog barks."}])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": []}, "no rows"),
        ({"dataset": DatasetDict()}, "one split"),
        ({"dataset": [PAIR, {**PAIR, "rejected": " "}]}, "row 1: 'rejected' is empty"),
        ({"dataset": [{"prompt": "a", "chosen": "b"}]}, "no column 'rejected'"),
        ({"dataset": [{**PAIR, "bridge_status": "edited"}]}, "already bridged"),
        ({"dataset": [{**PAIR, "id": 1}, {**PAIR, "id": {1j}}]}, "cannot be stored"),
        ({"editor": "gpt2"}, "LocalEditor"),
        ({"editor": tiny_model()}, "LocalEditor"),
        ({"editor": lambda a, b: a}, "function of"),
        ({"editor": lambda _: [{"text": EDIT}]}, "as text"),
        ({"fraction": 20}, "`fraction` is 20.*at most 1"),
        ({"workers": 0}, "`workers`"),
        ({"workers": 10**6}, "from 1 to 1024"),
        ({"template": "Fix {chosen}"}, "no {rejected}"),
        ({"template": "{rejected} {answer}"}, "answer"),
        ({"verifier": lambda row, _: row["answer"]}, "row 0: the verifier raised KeyError"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        bridge(**{"dataset": [PAIR], "editor": lambda _: EDIT, **changes})
