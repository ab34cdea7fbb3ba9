"""`blt publish`: uploads a model to the hub, in a form that this package and transformers both open."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi

from blt.cli.export import export
from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys
from blt.config.schema import parse
from blt.errors import BLTError, first_line, require, require_positive
from blt.formats.card import CARD, as_published, split_card
from blt.formats.folder import split_weights
from blt.io.files import read_json

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PublishConfig(ModelKeys):
    repo: str
    private: bool
    license: str | None
    shard_bytes: int
    cache_dir: Path

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "shard_bytes")
        require(self.checkpoint, "name the model to publish with checkpoint=")
        require(
            re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.repo, re.ASCII),
            f"repo must look like OWNER/NAME, not {self.repo!r}",
        )


def main(arguments: Sequence[str]) -> None:
    config = parse(PublishConfig, single_request("publish", arguments).values)
    name, api, cache = config.model_name(), HfApi(), config.cache_dir.expanduser()
    lm = config.load(name)
    cache.mkdir(parents=True, exist_ok=True)
    # The files come out the same each time, so the hub skips what an earlier attempt has sent.
    with tempfile.TemporaryDirectory(dir=cache, prefix="publish-") as scratch:
        folder = Path(scratch)
        # A Llama loses nothing in its own form. A BLT would lose its cache there.
        export(lm, name, folder, config, wraps=not (lm.patcher and lm.patcher.token_vocabulary()))
        _refuse_local_paths(read_json(folder / "config.json"), "")
        card = (folder / CARD).read_text("utf-8")
        licence = config.license or split_card(card)[0].get("license", "unknown")
        split_weights(folder, config.shard_bytes)
        with _failures_explained(config.repo):
            url = api.create_repo(config.repo, private=config.private, exist_ok=True)
            is_private = (info := api.model_info(config.repo)).private
            require(
                is_private or not config.private,
                f"{config.repo} exists, and is public. To upload there, add private=false.",
            )
            if any(each.rfilename == "config.json" for each in info.siblings or ()):
                log.info(
                    f"This replaces the model in {config.repo}, which stays as {config.repo}@{info.sha}."
                )
            licence = info.card_data.get("license") if licence == "unknown" and info.card_data else licence
            (folder / CARD).write_text(as_published(card, config.repo, licence), "utf-8")
            api.upload_folder(
                repo_id=config.repo,
                folder_path=folder,
                commit_message="Upload the model",
                delete_patterns=["model*.safetensors*", "tokenizer.json", "chat_template.jinja"],
            )
    log.info(f"The model is at {url}, which is {'private' if is_private else 'public'}.")


def _refuse_local_paths(value: object, key: str) -> None:
    """The options of a user's own class may hold one. Labels and a tokenizer's texts are no paths."""
    if isinstance(value, dict):
        for name, each in value.items():
            _refuse_local_paths(None if name in ("names", "chat_template") else each, f"{key}.{name}")
    for each in value if isinstance(value, list) else ():
        _refuse_local_paths(each, key)
    require(
        not (isinstance(value, str) and re.match(r"((~|\.\.?)?/|[A-Za-z]:\\)[\w.]", value)),
        f"The model's {key[1:]} holds the local path {value}, which would be published. Remove it from the model.",
    )


@contextmanager
def _failures_explained(repository: str) -> Iterator[None]:
    try:
        yield
    except BLTError:
        raise
    except Exception as error:  # Whatever the HTTP client raises.
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = (
            "Log in with `hf auth login`, with a token that may write there."
            if status in (401, 403)
            else "Run the command again to carry on."
        )
        raise BLTError(f"Uploading to {repository} failed: {first_line(error)}\n{remedy}") from None
