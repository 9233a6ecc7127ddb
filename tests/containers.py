"""Labelled pictures, written in each form of data set."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image
from support import picture

NAMES = ["ant", "bee", "cat", "dog", "eel"]
PIXELS = np.stack([picture(seed, (24, 20)) for seed in range(20)])
LABELS = np.repeat(np.arange(5), 4)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


MEMBERS = {
    f"{NAMES[label]}/{n:02}.png": png(pixels) for n, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True))
}


def write_zip(path, members=MEMBERS):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def write_tar(path, members=MEMBERS):
    with tarfile.open(path, "w" if str(path).endswith(".tar") else "w:gz") as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def write_table(path, files, names=None, **columns):
    """As Hugging Face does. `names` are the classes of the first of the other columns."""
    features = {next(iter(columns)): {"names": names}} if names else {}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"img": [{"bytes": data, "path": None} for data in files], **columns}, metadata=about)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=7)


def write_shards(folder, count, files, labels, names=NAMES):
    for old in folder.glob("data/*.parquet"):
        old.unlink()
    for number, rows in enumerate(np.array_split(np.arange(len(files)), count)):
        path = folder / f"data/test-{number:05}-of-{count:05}.parquet"
        write_table(path, [files[row] for row in rows], names, label=np.array(labels)[rows])
    return folder
