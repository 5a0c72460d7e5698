"""Models from files. What a file is follows from its first bytes, and no pickle is ever opened."""

import json
import logging
import re
import zipfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, first_line, require_extra
from offprints.shared.io.formats import MALFORMED
from offprints.shared.io.text import read_text

from .._math.forest import Forest, Predict
from . import lightgbm_reader, xgboost_reader

logger = logging.getLogger(__name__)

_ADVICE = (
    'Save it with XGBoost\'s save_model("model.json"), LightGBM\'s save_model("model.txt"), '
    'CatBoost\'s save_model("model.cbm") or skops.io.dump(model, "model.skops"), or as ONNX.'
)
_OTHER_FORMATS = {b"\x89HDF": "HDF5", b"binf": "XGBoost's old binary format", b"PAR1": "Parquet"}


def read_file(path: Path, missing: float | None) -> Any:
    """A forest with its library's predictions, or the model of scikit-learn, CatBoost or ONNX."""
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    start = head[:2]
    if start[:1] == b"\x80" or path.suffix.lower() in (".pkl", ".pickle", ".joblib"):
        raise InputError(f"{path}: a pickle can run any code, so it is not opened. {_ADVICE}")
    is_onnx = path.suffix.lower() == ".onnx" or start[:1] == b"\x08"
    is_binary = is_onnx or start in (b"PK", b"{L") or head.startswith(b"CBM1")
    if not is_binary and (kind := _other_format(head)):
        raise InputError(f"{path}: this is {kind}, which is not read. {_ADVICE}")
    text = None if is_binary else read_text(path).lstrip()
    try:
        if is_onnx:
            require_extra("onnx", package="senspb", extra="onnx")
            require_extra("onnxruntime", package="senspb", extra="onnx")
            from .onnx_reader import from_onnx, read_onnx

            return from_onnx(read_onnx(path))
        if head.startswith(b"CBM1"):
            return _catboost(path, is_json=False)
        if text is None:
            return _binary(path, missing, is_zip=start == b"PK")
        if text.startswith("tree\n"):
            return _from_text(text)
        if text.startswith("{") and "learner" in (document := json.loads(text)):
            return _from_document(document, missing)
        if text.startswith("{") and "features_info" in document:
            return _catboost(path, is_json=True)
        raise InputError(f"This is no saved model, though it may be the dump of one. {_ADVICE}")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (*MALFORMED, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: the model is damaged ({first_line(error):.100}). {_ADVICE}"
        ) from error


def _other_format(head: bytes) -> str | None:
    """The name of a format that is not read, from a file's first bytes."""
    if b"<PMML" in head:
        return "PMML"
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            return name
    is_text = head[:2] in (b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b") or not re.search(
        b"[\0-\x08]", head
    )
    return None if is_text else "a binary format, such as XGBoost's old one"


def _catboost(path: Path, *, is_json: bool) -> Any:
    if not find_spec("catboost"):
        raise InputError("It needs catboost to be read. Install that.")
    from .catboost_reader import read_catboost

    return read_catboost(path, is_json=is_json)


def _binary(path: Path, missing: float | None, *, is_zip: bool) -> Any:
    if not find_spec("sklearn" if is_zip else "xgboost"):
        raise InputError(f"It needs {'skops' if is_zip else 'xgboost'} to be read. Install that.")
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            if "schema.json" not in archive.namelist():
                raise InputError(f"This is a zip archive, but not one of skops. {_ADVICE}")
        from .sklearn_reader import read_skops

        return read_skops(path)
    import xgboost

    booster = xgboost.Booster(model_file=bytearray(path.read_bytes()))
    return _from_document(json.loads(booster.save_raw("json")), missing)


def _from_document(
    document: dict[str, Any], missing: float | None
) -> tuple[Forest, Predict | None]:
    options: dict[str, Any] = {"stops_early": xgboost_reader.saved_by_wrapper(document)}
    options |= {} if missing is None else {"missing": missing}
    forest = xgboost_reader.read_document(document, **options)
    if not _is_installed("xgboost"):
        return forest, None
    import xgboost

    booster = xgboost.Booster(
        model_file=bytearray(json.dumps(document, ensure_ascii=False), "utf-8")
    )
    return forest, xgboost_reader.predictor(booster, document, forest, **options)


def _from_text(text: str) -> tuple[Forest, Predict | None]:
    forest = lightgbm_reader.parse_text(text)
    if not _is_installed("lightgbm"):
        return forest, None
    import lightgbm

    # LightGBM ends the process over a wrong `tree_sizes`, or damage in the training parameters that
    # follow the trees. It predicts without either.
    trees = "".join(text.partition("\nend of trees\n")[:2])
    lines = (line for line in trees.split("\n") if not line.startswith("tree_sizes="))
    try:
        return forest, lightgbm_reader.predictor(lightgbm.Booster(model_str="\n".join(lines)))
    except lightgbm.basic.LightGBMError as error:
        raise ValueError(error) from error


def _is_installed(library: str) -> bool:
    if not (found := find_spec(library)):
        logger.warning(
            "%s is not installed, so the model is not checked against it, and pairs are replayed "
            "on the parsed trees.",
            library,
        )
    return bool(found)
