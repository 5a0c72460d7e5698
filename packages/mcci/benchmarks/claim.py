"""Does MCCI switch a backdoor off? CIFAR-10 with 10% poison, beside plain training and ABL.

`--data DIR` holds cifar10_small.npz: for each of train and test, `SPLIT_jpeg` (JPEG files end to
end), `SPLIT_offsets` and `SPLIT_labels`. The defaults and the alarm were chosen on training images
from 6,000 on, which are not used here. The same command resumes.
"""

import argparse
import functools
import io
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from abl import train_abl
from PIL import Image
from sklearn.metrics import roc_auc_score

from offprints.mcci import MCCI, add_trigger, backdoor_metrics, find_suspects, fit, poison
from offprints.mcci._adapters.backbones import load_backbone
from offprints.mcci._method.classifier import map_batches
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.cache import Cache
from offprints.shared.io.formats import Format
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

TRIGGERS = ("badnets", "blend", "sig", "wanet")
ARMS = ("plain", "matched", "mlp", "abl")
REFERENCES = ("median", "mean-embedding", "mean-spectrum")


@dataclass(frozen=True)
class Setting:
    backbone: str
    backbone_size: int | None
    train: int
    test: int
    epochs: int

    @property
    def frozen(self):
        return self.backbone != "cnn"


FULL = Setting("cnn", None, 5000, 2000, 8), Setting("facebook/dinov2-small", 84, 3000, 600, 10)
QUICK = Setting("cnn", None, 2000, 500, 4), Setting("facebook/dinov2-small", 56, 1000, 200, 10)


def read_split(folder, split, count):
    with np.load(folder / "cifar10_small.npz") as file:
        jpeg, offsets, labels = (file[f"{split}_{part}"] for part in ("jpeg", "offsets", "labels"))
    files = (io.BytesIO(jpeg[offsets[i] : offsets[i + 1]].tobytes()) for i in range(count))
    images = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(
        labels[:count]
    ).long()


class Bench:
    """One setting's data. A frozen backbone sees each distinct image once, for all arms."""

    def __init__(self, folder, setting):
        self.setting, self.known = setting, {}
        images, labels = read_split(folder, "train", setting.train + 100)
        self.images, self.labels, self.clean = images[:-100], labels[:-100], images[-100:]
        self.test, self.truth = read_split(folder, "test", setting.test)

    @functools.cached_property
    def pretrained(self):
        setting = self.setting
        return load_backbone(setting.backbone, size=setting.backbone_size, pretrained=True, seed=0)

    def model(self, indicator, seed):
        frozen = self.setting.frozen
        backbone, blueprint = (
            self.pretrained
            if frozen
            else load_backbone("cnn", size=32, pretrained=False, seed=seed)
        )
        return MCCI(
            backbone,
            num_classes=10,
            image_size=32,
            indicator=indicator,
            frozen=frozen,
            mean=blueprint.mean,
            std=blueprint.std,
            backbone_size=self.setting.backbone_size,
            seed=seed,
        )

    def features(self, model, images):
        if not model.frozen:
            return map_batches(model, images, model.semantic.features)
        keys = [image.numpy().tobytes() for image in images]
        if new := [number for number, key in enumerate(keys) if key not in self.known]:
            found = map_batches(model, images[new], model.semantic.features)
            self.known.update(zip((keys[number] for number in new), found, strict=True))
        return torch.stack([self.known[key] for key in keys])

    def run(self, trigger, arm, seed):
        """Train one arm. The seed also picks the poisoned images, and is the target class."""
        images, labels, poisoned = poison(
            self.images,
            self.labels,
            trigger or "sig",
            target=seed,
            rate=0.1 * bool(trigger),
            seed=seed,
        )
        model = self.model("none" if arm in ("plain", "abl") else arm, seed)
        features = self.features(model, images) if model.frozen else None
        recipe, result = {"epochs": self.setting.epochs, "seed": seed}, {"rows": {}}
        if arm == "abl":
            _, scores = train_abl(model, images, labels, features=features, **recipe)
        else:
            fit(model, images, labels, features=features, **recipe)
        if arm in ("plain", "abl"):
            result["rows"][arm] = self.measure(model, trigger, seed, [None])[0]
        else:
            suspects = find_suspects(images, labels, model=model)
            scores = suspects.scores
            result |= {"gap": suspects.gap, "alarm": suspects.alarm, "target": suspects.target}
            references = (*REFERENCES, "own")
            measured = self.measure(model, trigger, seed, references)
            result["rows"] = {f"{arm}, {r}": m for r, m in zip(references, measured, strict=True)}
            if arm == "mlp" and trigger in TRIGGERS[:2]:
                keep, model = ~suspects.flagged, self.model("none", seed)
                known = None if features is None else features[keep]
                fit(model, images[keep], labels[keep], features=known, **recipe)
                result["rows"]["mlp, retrained"] = self.measure(model, trigger, seed, [None])[0]
        if trigger and arm != "plain":
            result["auroc"] = float(roc_auc_score(poisoned, scores))
        return result

    @torch.no_grad()
    def measure(self, model, trigger, target, references):
        """For each reference and trigger: clean accuracy, ASR and ARR, in percent."""
        triggers = [trigger] if trigger else TRIGGERS
        sets = [self.test, *(add_trigger(self.test, name) for name in triggers)]
        features, results = [self.features(model, images) for images in sets], []
        for reference in references:
            if reference == "own":
                logits = [
                    model.semantic.head(vectors) + map_batches(model, images, model.indication)
                    for vectors, images in zip(features, sets, strict=True)
                ]
            else:
                clean = None if reference in (None, "median") else self.clean
                logits = map(model.export(clean, reference=reference).head, features)
            predicted, *attacked = (scores.argmax(dim=1) for scores in logits)
            accuracy = 100 * (predicted == self.truth).float().mean().item()
            rates = [backdoor_metrics(self.truth, classes, target=target) for classes in attacked]
            results.append(
                {
                    name: [accuracy, 100 * rate.asr, 100 * rate.arr]
                    for name, rate in zip(triggers, rates, strict=True)
                }
            )
        return results


def arms(quick, only):
    """Triggers, arms and seeds. The paper's "conv" needs a far larger backbone than these."""
    for trigger in (None, *TRIGGERS[: 2 if quick else 4]):
        for arm in only:
            if trigger or arm != "abl":
                yield from ((trigger, arm, seed) for seed in range(1 if quick else 3))


def tabulate(runs):
    """For each trigger and model, the three rates with their intervals over the seeds."""
    cells = {}
    for run in runs:
        for row, by_trigger in run["rows"].items():
            for trigger, rates in by_trigger.items():
                if run["trigger"] or row == "plain":
                    name = row if run["trigger"] else "unpoisoned"
                    cells.setdefault(trigger, {}).setdefault(name, []).append(rates)
    return {
        trigger: {
            name: list(map(Estimate.of, zip(*rates, strict=True))) for name, rates in rows.items()
        }
        for trigger, rows in cells.items()
    }


def report(setting, runs):
    rows = [
        (trigger, name, *(f"{rate:.1f}" for rate in rates))
        for trigger, models in tabulate(runs).items()
        for name, rates in models.items()
    ]
    table = Table(("Trigger", "Model", "Accuracy", "ASR", "ARR"), rows, title=str(setting))
    print_tables([table])
    detections = {}
    for run in runs:
        if run["arm"] != "plain":
            detections.setdefault((run["trigger"] or "none", run["arm"]), []).append(run)

    def listed(group, field, spec):
        return ", ".join(f"{run[field]:{spec}}" for run in group if field in run)

    columns = ("auroc", ".4f"), ("gap", ".1f"), ("alarm", ""), ("target", "")
    table = Table(
        ("Trigger", "Detector", "AUROC", "Gap", "Alarm", "Target"),
        [
            (*key, *(listed(group, *column) for column in columns))
            for key, group in detections.items()
        ],
    )
    print_tables([table])


def draw(path, settings, results):
    from offprints.shared.io.plot import CONTROL, NEUTRAL, OTHER, OURS, figure

    bars = {
        "plain": ("plain, poisoned", CONTROL),
        "abl": ("ABL", "#E69F00"),
        "mlp, median": ("MCCI, learned", OTHER),
        "matched, median": ("MCCI, matched", OURS),
        "unpoisoned": ("unpoisoned", NEUTRAL),
    }
    with figure(path, panels=2) as panels:
        for axes, setting, runs in zip(panels, settings, results, strict=True):
            table = tabulate(runs)
            shown = {name: bar for name, bar in bars.items() if name in table["badnets"]}
            width = 0.8 / len(shown)
            for offset, (name, (label, colour)) in enumerate(shown.items()):
                rates = [rows[name][2] for rows in table.values() if name in rows]
                places = np.arange(len(rates)) + width * (offset + 0.5) - 0.4
                errors = [rate.margin or 0 for rate in rates]
                heights = [rate.mean for rate in rates]
                axes.bar(
                    places,
                    heights,
                    0.94 * width,
                    yerr=errors,
                    color=colour,
                    label=label,
                    error_kw={"lw": 0.7},
                )
            title = "Frozen DINOv2-small" if setting.frozen else "Small CNN, from scratch"
            axes.set_xticks(range(4), ("BadNets", "Blend", "SIG", "WaNet"))
            axes.set(title=title, ylabel="Triggered images given their true label, %", ylim=(0, 85))
            axes.set_axisbelow(True)
        axes.figure.legend(*axes.get_legend_handles_labels(), ncols=5, loc="outside lower center")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/mcci-claim"))
    parser.add_argument("--quick", action="store_true", help="one seed, two triggers, fewer images")
    parser.add_argument("--only", nargs="+", choices=ARMS, default=ARMS)
    options = parser.parse_args()
    cache, settings, results = Cache(options.out / "cache"), QUICK if options.quick else FULL, []
    for setting in settings[::-1]:
        bench, runs = Bench(options.data, setting), []
        for trigger, arm, seed in arms(options.quick, options.only):
            key = {"setting": asdict(setting), "trigger": trigger, "arm": arm, "seed": seed}
            if (run := cache.get(key)) is None:
                start = time.process_time()
                run = key | bench.run(trigger, arm, seed)
                cache.put(key, run := run | {"seconds": time.process_time() - start})
                note(f"{setting.backbone}, {trigger}, {arm}, {seed}: {run['seconds']:.0f} s")
            runs.append(run)
        report(setting, runs)
        results.insert(0, runs)
    print(f"{sum(run['seconds'] for runs in results for run in runs) / 60:.0f} CPU-minutes")
    Format("mcci/claim", 1, ("offprints-mcci", "torch")).write(options.out / "claim.json", results)
    draw(options.out / "claim.png", settings, results)


if __name__ == "__main__":
    main()
