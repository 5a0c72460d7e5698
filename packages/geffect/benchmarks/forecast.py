"""Does `at_risk` foretell which kept rows get damaged, and does it help to protect those rows?

    python benchmarks/forecast.py --data DIR

DIR holds TOFU's forget10.jsonl and retain_eval.jsonl. A model learns 72 short rows, and serves five
seeds, each of which draws 12 of them to forget and 48 to keep. Every run is read where the NLL of
the rows to forget has risen by 2. The same command resumes.
"""

import argparse
import copy
import functools
import random
import statistics
import tempfile
import time
from pathlib import Path

from scipy import stats
from transformers import PrinterCallback, TrainerCallback

from offprints.geffect import UnlearningConfig, UnlearningTrainer, at_risk, mix_weights
from offprints.geffect._method.answers import score_answers
from offprints.geffect._method.bound_loss import RISK
from offprints.geffect._method.effect import open_analyzer
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.finetune import finetune, freeze_embeddings
from offprints.geffect._method.gradients import risk
from offprints.geffect._method.rows import read_rows
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device
from offprints.shared.io.cache import Cache
from offprints.shared.progress import note
from offprints.shared.stats import Estimate
from offprints.shared.torch_utils import eval_mode

MODEL, LONGEST, EPOCHS, SEEDS_A_MODEL = "EleutherAI/pythia-31m", 40, 14, 5
TAUGHT, FORGOTTEN, KEPT, PROTECTED = 72, 12, 48, 12
TARGET, BATCH, MOST_STEPS = 2.0, 6, 200
RATES = {"ga": 5e-5, "wga": 1e-4}
SETTINGS = MODEL, LONGEST, EPOCHS, TAUGHT, FORGOTTEN, KEPT, PROTECTED, TARGET, BATCH, RATES


@functools.lru_cache(maxsize=4)
def taught_model(data, number):
    model = lm.load_causal_lm(MODEL, attn_implementation="eager").to(choose_device())
    encoder = Encoder(model, lm.load_tokenizer(MODEL))
    rows = read_rows(data / "forget10.jsonl", "") + read_rows(data / "retain_eval.jsonl", "")
    pairs = zip(rows, encoder.encode_rows(rows), strict=True)
    rows = random.Random(number).sample([row for row, e in pairs if len(e) <= LONGEST], TAUGHT)
    freeze_embeddings(model)
    finetune(model, encoder.encode_rows(rows), EPOCHS, rate=4e-4, batch_size=BATCH, seed=number)
    return model.eval(), encoder, rows


class Study:
    """One seed's rows, and the model that has learnt them."""

    def __init__(self, data, seed):
        self.model, self.encoder, rows = taught_model(data, seed // SEEDS_A_MODEL)
        drawn = random.Random(seed).sample(rows, FORGOTTEN + KEPT)
        self.seed, self.forget, self.kept = seed, drawn[:FORGOTTEN], drawn[FORGOTTEN:]
        self.before = self.kept_nlls(self.model)

    def kept_nlls(self, model):
        answers = score_answers(model.eval(), self.encoder.encode_rows(self.kept), BATCH)
        return [answer.nll for answer in answers]

    def long_step(self, objective="ga"):
        given = self.model, self.encoder.tokenizer, self.forget, self.kept
        harms = sorted(at_risk(*given, objective, target=TARGET), key=lambda harm: harm.index)
        return [harm.damage for harm in harms]

    def first_order(self):
        """Each kept row's gradient times GA's step, which is the forget risk's gradient."""
        given = self.model, self.encoder, self.forget, self.kept, [], None, BATCH, 0
        with open_analyzer(*given) as (analyzer, _):
            kept = analyzer.sets[1]
            products = analyzer.table(RISK, kept, analyzer.risk_gradients[:1]).sum(dim=(1, 2))
        return [value / len(e.answer) for value, e in zip(products.tolist(), kept, strict=True)]

    def damage(self, objective, protected=None, seed_offset=0):
        """Each kept row's rise in NLL after a real run, with KL on any `protected` rows."""
        model, previous = copy.deepcopy(self.model), copy.deepcopy(self.model)
        forget = self.encoder.encode_rows(self.forget)
        risks = [risk(model, forget, BATCH)]
        goal = risks[0] + TARGET

        class StopAtGoal(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                with eval_mode(model):
                    risks.append(risk(model, forget, BATCH))
                if risks[-1] >= goal:
                    control.should_training_stop = True
                else:
                    previous.load_state_dict(model.state_dict())

        with tempfile.TemporaryDirectory() as folder:
            args = UnlearningConfig(
                folder,
                objective=objective,
                regularizer="kl" if protected else None,
                learning_rate=RATES[objective],
                lr_scheduler_type="constant",
                max_steps=MOST_STEPS,
                per_device_train_batch_size=BATCH,
                seed=self.seed + seed_offset,
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = UnlearningTrainer(
                model,
                args,
                forget=self.forget,
                retain=protected and [self.kept[index] for index in protected],
                processing_class=self.encoder.tokenizer,
                callbacks=[StopAtGoal()],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        assert risks[-1] >= goal, f"Seed {self.seed} did not forget enough."
        # Take back the part of the last step that went past the goal.
        mix_weights(model, previous, (goal - risks[-2]) / (risks[-1] - risks[-2]))
        return [new - old for old, new in zip(self.before, self.kept_nlls(model), strict=True)]

    def forecasts(self):
        forecasts = {
            "the product of gradients": self.first_order(),
            "at_risk": self.long_step(),
            "a second run of GA": self.damage("ga", seed_offset=1000),
        }
        return {"forecasts": forecasts, "ga": self.damage("ga")}

    def wga_forecast(self):
        return {"at_risk for WGA": self.long_step("wga")}

    def protections(self):
        forecast = self.long_step()
        ranked = sorted(range(KEPT), key=lambda index: -forecast[index])
        protected = {
            "all kept rows": range(KEPT),
            "a random quarter": range(PROTECTED),  # They are in random order.
            "the quarter most at risk": ranked[:PROTECTED],
        }
        return {"protected": {name: self.damage("wga", rows) for name, rows in protected.items()}}


def print_results(seeds):
    forecasts = [seed["forecasts"] | {"at_risk for WGA": seed["at_risk for WGA"]} for seed in seeds]
    runs = {
        "under GA": [seed["ga"] for seed in seeds],
        "under WGA with KL": [seed["protected"]["all kept rows"] for seed in seeds],
    }

    def agreement(name, run):
        pairs = zip(forecasts, run, strict=True)
        found = [stats.spearmanr(forecast[name], damage).statistic for forecast, damage in pairs]
        return f"{Estimate.of(found):.2f}"

    rows = [[name, *(agreement(name, run) for run in runs.values())] for name in forecasts[0]]
    title = f"Spearman with each kept row's damage, over {len(seeds)} seeds"
    agreements = Table(["forecast", *runs], rows, title)

    def damages(name, summary):
        return [summary(seed["protected"][name]) for seed in seeds]

    rows = []
    for name in seeds[0]["protected"]:
        rows.append([name])
        for summary in (statistics.fmean, max):
            ours, control = damages(name, summary), damages("a random quarter", summary)
            lead = Estimate.of([one - other for one, other in zip(ours, control, strict=True)])
            rows[-1] += [f"{Estimate.of(ours):.3f}", f"{lead:.3f}"]
    header = ["KL is given", "mean damage", "minus random", "worst row", "minus random"]
    print_tables([agreements, Table(header, rows, "The rise in NLL on all kept rows under WGA")])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/geffect-forecast"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(7000, 7020))
    options = parser.parse_args()
    lm.silence_logs()
    cache, found, seconds = Cache(options.out), {seed: {} for seed in options.seeds}, 0
    for part in (Study.forecasts, Study.wga_forecast, Study.protections):
        for seed in options.seeds:
            if cache.get(key := (SETTINGS, part.__name__, seed)) is None:
                began = time.process_time()
                result = part(Study(options.data, seed))
                cache.put(key, {**result, "seconds": time.process_time() - began})
                note(f"Seed {seed}, {part.__name__}: {time.process_time() - began:.0f} CPU-seconds")
            found[seed] |= cache.get(key)
            seconds += found[seed]["seconds"]
    print_results(list(found.values()))
    print(f"The runs took {seconds / 60:.0f} CPU-minutes.")


if __name__ == "__main__":
    main()
