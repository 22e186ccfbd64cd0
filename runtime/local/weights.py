"""From a model's name to a GGUF file on disk, downloading and converting once."""

import hashlib
import re
from pathlib import Path

import filelock
import huggingface_hub as hub

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.files import cache_folder, replacing
from stratagem.runtime.local.architecture import Architecture
from stratagem.runtime.local.convert import CONVERTER_VERSION, Checkpoint
from stratagem.runtime.local.hub import REPOSITORY_PATTERN, downloading

_HUB_NAME = re.compile(rf"({REPOSITORY_PATTERN})(?:/(.+\.gguf))?")
_PREFERRED = ("Q4_K_M", "Q4_0", "Q8_0")
# Projectors, importance matrices, and drafts. A whole model may have -MTP- in its name.
_NO_MODEL = re.compile("(?i:mmproj|imatrix|^mtp-|eagle3-|dflash-|dspark-)|mtp-")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_BESIDE_WEIGHTS = re.compile(
    r"model.*\.safetensors|chat_template\.(jinja|json)|tokenizer(_config)?\.json"
)
_FORMS = (
    "Give a .gguf file, a folder of safetensors, or a hub name such as "
    "HuggingFaceTB/SmolLM2-360M-Instruct. For a model on a server, give its base URL too."
)


def find_gguf(model: str, quantization: str | None) -> tuple[str, Path]:
    """Return the model's name, which never holds a local path, and its file."""
    path = Path(model).expanduser()
    if path.is_file():
        return path.stem, _checked(path.absolute())
    if model and path.is_dir():
        return path.resolve().name, _from_folder(path.resolve(), quantization)
    name = _HUB_NAME.fullmatch(model)
    if name is None or name[1].endswith(".gguf"):
        raise InputError(f"There is no model {model!r}. {_FORMS}")
    # The note names the finished file, so that a model that is here needs no network.
    note = (
        cache_folder("models") / f"{name[1].replace('/', '--')}-{_digest(model, quantization)}.txt"
    )
    if note.is_file() and (path := Path(note.read_text("utf-8"))).is_file():
        return model, path
    path = _from_hub(name[1], name[2], quantization)
    with replacing(note) as scratch:
        scratch.write_text(str(path), "utf-8")
    return model, path


def _from_hub(repository: str, file: str | None, quantization: str | None) -> Path:
    with downloading(f"{repository}/{file}" if file else repository, _FORMS):
        info = hub.model_info(repository)
        files = [sibling.rfilename for sibling in info.siblings or []]

        def fetch(name: str) -> Path:  # The hub's client moves a file into place once it is whole.
            return Path(hub.hf_hub_download(repository, name, revision=info.sha))

        if file := file or _choose(files, quantization):
            paths = [fetch(shard) for shard in _shards(file)]
            return _checked(paths[0])
        weights = list(filter(_BESIDE_WEIGHTS.fullmatch, files))
        if "config.json" not in files or not any(name.endswith("tensors") for name in weights):
            raise InputError(f"{repository} holds neither a GGUF nor safetensors. {_FORMS}")
        folder = fetch("config.json").parent
        Architecture(folder)  # Refuse an architecture before its weights are fetched.
        for name in weights:
            fetch(name)
    return _converted(folder, repository.split("/")[1], quantization)


def _from_folder(folder: Path, quantization: str | None) -> Path:
    if file := _choose(sorted(path.name for path in folder.iterdir()), quantization):
        return _checked(folder / file)
    if not any(folder.glob("*.safetensors")):
        raise InputError(f"{folder} holds neither a GGUF nor safetensors. {_FORMS}")
    return _converted(folder, folder.name, quantization)


def _choose(files: list[str], quantization: str | None) -> str | None:
    ggufs = [
        name for name in files if name.endswith(".gguf") and not _NO_MODEL.search(Path(name).name)
    ]
    for wanted in [quantization] if quantization else _PREFERRED:
        pattern = f"(?i)(?<![a-z]){wanted.replace('F16', 'FP?16')}"
        if matches := [name for name in ggufs if re.search(pattern, name)]:
            return min(matches)
    if not ggufs or any(name.endswith(".safetensors") for name in files):
        return None
    if len(ggufs) == 1 and not quantization:
        return ggufs[0]
    raise InputError(f"Add one of these files to the model's name: {', '.join(ggufs)}.")


def _shards(file: str) -> list[str]:
    if (shard := _SHARD.search(file)) is None:
        return [file]
    stem, count = file[: shard.start()], shard[1]
    return [f"{stem}-{index + 1:05}-of-{count}.gguf" for index in range(int(count))]


def _converted(folder: Path, name: str, quantization: str | None) -> Path:
    checkpoint = Checkpoint(folder)
    quantization = quantization or ("Q8_0" if checkpoint.size < 1e9 else "Q4_0")
    stamps = [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(folder.iterdir())
        if path.suffix in (".safetensors", ".json", ".jinja")
    ]
    target = cache_folder("models") / f"{name}-{quantization}-{_digest(stamps)}.gguf"
    with filelock.FileLock(target.with_suffix(".lock")):
        if not target.exists():
            for leftover in target.parent.iterdir():  # Of a conversion that was killed.
                if leftover.name.startswith(f".{target.name}."):
                    leftover.unlink()
            try:
                with replacing(target) as scratch:
                    checkpoint.write_gguf(scratch, name, quantization)
            except OSError as error:
                raise InputError(
                    f"Can't write {target}: {error}. Free some space, or set STRATAGEM_CACHE."
                ) from None
    return target


def _checked(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file. {_FORMS}")
    return path


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((CONVERTER_VERSION, parts)).encode()).hexdigest()[:12]
