import io
from types import SimpleNamespace

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from offprints.shared.errors import InputError
from offprints.shared.io.image_sets import number_classes, open_images
from offprints.shared.io.images import StoredImage

COUNT = 150  # More than two batches of rows.
LABELS = ["cat"] * 100 + ["dog"] * 50
NAMES = [f"{label}/{shade:03}.png" for shade, label in enumerate(LABELS)]


def encoded(image, kind="PNG"):
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def shades(images):
    return list(images.map(lambda image: image.read().getpixel((0, 0))[0], workers=3))


@pytest.fixture(scope="module")
def pictures():
    return [Image.new("L", (4, 3), shade) for shade in range(COUNT)]


@pytest.fixture(scope="module")
def dataset(pictures):
    features = {"photo": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])}
    columns = {"photo": pictures, "label": LABELS}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.fixture(scope="module")
def sources(tmp_path_factory, pictures, dataset):
    home = tmp_path_factory.mktemp("images")
    for name, picture in zip(NAMES, pictures, strict=True):
        (home / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(home / "folder" / name)
    lines = [f"folder\\{name};{label}" for name, label in zip(NAMES, LABELS, strict=True)]
    (home / "paths.csv").write_text("\r\n".join(["\ufeffFile Name;Label", *lines]), "utf-8")
    dataset.to_parquet(home / "hub.parquet", batch_size=40)
    for index in range(2):
        dataset.shard(2, index).to_parquet(home / f"shards/data/train-0000{index}-of-00002.parquet")
    plain = pyarrow.table({"Image": [*map(encoded, pictures)], "class": LABELS})
    pyarrow.parquet.write_table(plain, home / "bytes.parquet")

    class ImageFolder(SimpleNamespace):
        def __len__(self):
            return COUNT

        def __getitem__(self, index):
            raise AssertionError("This would decode the file, and apply the transform.")

    samples = [(str(home / "folder" / name), int("dog" in name)) for name in NAMES]
    return {name.name: name for name in home.iterdir()} | {
        "Dataset": dataset.with_transform(lambda rows: 1 / 0),
        "ImageFolder": ImageFolder(samples=samples, classes=["cat", "dog"]),
        "pairs": list(zip(pictures, LABELS, strict=True)),
    }


@pytest.mark.parametrize(
    "kind",
    "folder paths.csv hub.parquet shards bytes.parquet Dataset ImageFolder pairs".split(),  # noqa: SIM905
)
def test_every_source_gives_the_same_images_and_labels(sources, kind):
    images = open_images(sources[kind])
    classes, numbers = images.classes()
    assert [classes[number] for number in numbers] == images.labels == LABELS
    assert shades(images) == list(range(COUNT))
    assert len(set(images.names)) == COUNT
    some = images.select([3, 63, 64, 75, 149]).select([0, 2, 3, 4])
    assert (shades(some), some.labels) == ([3, 64, 75, 149], ["cat", "cat", "cat", "dog"])


def test_stored_class_numbers_are_kept(sources):
    for kind in ("Dataset", "hub.parquet"):
        assert open_images(sources[kind]).classes() == (["dog", "cat"], [1] * 100 + [0] * 50)


def test_a_shuffled_data_set_keeps_images_and_labels_together(dataset):
    images = open_images(dataset.shuffle(seed=0))
    found = shades(images)
    assert found != sorted(found)
    assert images.labels == [LABELS[shade] for shade in found]


def test_lists_of_labels_and_missing_ones(tmp_path, pictures):
    label = datasets.ClassLabel(names=["a", "b"])
    features = {"image": datasets.Image(), "labels": datasets.List(label), "other": label}
    columns = {"image": pictures[:2], "labels": [[1, 0], []], "other": [-1, 1]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(
        tmp_path / "a.parquet"
    )
    images = open_images(tmp_path / "a.parquet")
    assert images.labels == [["b", "a"], []]
    assert [row.fields["other"] for row in images.rows] == [None, "b"]
    with pytest.raises(InputError, match=r"a.parquet, row 1: .* Give one class"):
        images.classes()


def test_images_without_other_columns_keep_their_file_names(tmp_path, pictures):
    cells = [{"bytes": encoded(pictures[shade]), "path": f"{shade}.png"} for shade in (5, 6)]
    pyarrow.parquet.write_table(pyarrow.table({"image": cells}), tmp_path / "a.parquet")
    images = open_images(tmp_path / "a.parquet")
    assert (images.names, images.labels, shades(images)) == (["5.png", "6.png"], [None] * 2, [5, 6])


def test_numbers_sort_as_numbers():
    assert number_classes([10, 2, 10]) == (["2", "10"], [1, 0, 1])


def test_labels_that_look_alike_are_one_class():
    labels = ["cat", " cat ", "caf\u00e9", "cafe\u0301"]
    assert number_classes(labels) == (["caf\u00e9", "cat"], [1, 1, 0, 0])


def test_a_pandas_table_is_refused_with_the_way_to_convert_it():
    with pytest.raises(InputError, match="from_pandas"):
        open_images(pyarrow.table({"image": NAMES}).to_pandas())


def test_a_large_jpeg_is_decoded_no_smaller_than_asked():
    photo = StoredImage(encoded(Image.new("RGB", (1600, 1000)), "JPEG"), "photo")
    assert photo.read().size == (1600, 1000)
    assert photo.read(min_side=224).size == (400, 250)


def test_what_cannot_be_read_is_named(tmp_path, dataset):
    for split in ("train", "test"):
        dataset.to_parquet(tmp_path / f"both/{split}-00000-of-00001.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), tmp_path / "text.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"image": [b"<html>"]}), tmp_path / "page.parquet")
    (tmp_path / "gone.csv").write_text("image,label\nx.png,a\n")
    for source, problem in [
        (tmp_path / "both", "several splits, test, train"),
        (tmp_path / "text.parquet", "which column"),
        (tmp_path / "page.parquet", "row 1: this is no image"),
        (tmp_path / "gone.csv", r"line 2 \(.*x.png\): it cannot be read"),
        (tmp_path / "nothing", "no such folder or file"),
        (datasets.DatasetDict(train=dataset), "Give one split"),
        (dataset.to_iterable_dataset(), "cannot be read twice"),
        ([(1.5, 0)], r"images\[0\]: the image is a float"),
        ([], "no images"),
    ]:
        with pytest.raises(InputError, match=problem):
            shades(open_images(source))
