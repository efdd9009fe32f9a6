"""Publishing an SAE on the Hugging Face Hub, with a model card."""

import html
import json
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from hooked_sae.io import serialization
from hooked_sae.io.sanitize import REPO_ID, escape_unprintable
from hooked_sae.sae import files
from hooked_sae.sae.formats.common import get_public_provenance

if TYPE_CHECKING:
    from hooked_sae.evaluation.report import Report
    from hooked_sae.sae.module import SAE

CARD, REPORT = "README.md", "report.json"


def push_sae(
    sae: "SAE",
    repo: str,
    subfolder: str | None,
    report: "Report | None",
    format: str,
    private: bool | None,
    overwrite: bool,
    token: str | None,
) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    prefix = PurePosixPath(subfolder or "")
    if not REPO_ID.fullmatch(repo) or prefix.is_absolute() or ".." in prefix.parts:
        raise ValueError(
            f'repo must be "owner/name" and subfolder a relative path inside it, got {repo!r} and '
            f"{subfolder!r}."
        )
    if report is not None and not hasattr(report, "to_dict"):
        raise TypeError(f"report must be one Report, not {type(report).__name__}.")
    metrics = None if report is None else report.to_dict()
    if metrics and not metrics["name"].startswith(f"{sae.site}, {sae.d_sae:,} latents"):
        raise ValueError(f"report is of another SAE ({metrics['name']}), not of {sae}.")
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        files.save_sae(sae, directory, format, overwrite=False)
        card = build_model_card(sae, repo, subfolder, report)
        (directory / CARD).write_text(card, encoding="utf-8")
        if metrics:
            serialization.write_json(directory / REPORT, metrics)
        uploads = {str(prefix / path.name): path for path in sorted(directory.iterdir())}

        api = HfApi(token=token)
        api.create_repo(repo, private=private, exist_ok=True)
        # `create_repo` leaves the visibility of an existing repository unchanged.
        if private and not api.repo_info(repo).private:
            raise ValueError(
                f"private=True, but {repo} is public, so nothing was uploaded. Make the repository "
                "private on the Hub, choose another repo, or omit private to publish the SAE."
            )
        reserved = (*files.ALL_WEIGHTS, *files.CONFIG_NAMES.values(), CARD, REPORT)
        names = {str(prefix / name) for name in reserved}
        existing = sorted(names.intersection(api.list_repo_files(repo)))
        if existing and not overwrite:
            raise FileExistsError(
                f"{repo} already contains {', '.join(existing)}. Choose another subfolder, or pass "
                "overwrite=True."
            )
        # Files left by the previous SAE would be mistaken for this one's.
        stale = [CommitOperationDelete(name) for name in existing if name not in uploads]
        added = [CommitOperationAdd(name, path) for name, path in uploads.items()]
        commit = api.create_commit(repo, [*stale, *added], commit_message=f"Add {sae}")
    return commit.commit_url


def build_model_card(sae: "SAE", repo: str, subfolder: str | None, report: "Report | None") -> str:
    origin = get_public_provenance(sae)
    name, version = origin.model.name, origin.model.version
    properties = {
        **{f"Model {i}": record.name for i, record in enumerate(origin.model.all_records[:-1])},
        "Last model" if origin.model.others else "Model": name,
        **{f"Model {key}": value for key, value in version.items()},
        "Weight processing": ", ".join(sae.processing) or "none",
        "Site": sae.site,
        "Latents": f"{sae.d_sae:,}",
        "Activation": sae.activation,
        "Input normalisation": sae.normalize,
        "Training data": origin.source,
        "Training tokens": origin.training and f"{origin.training.tokens:,}",
        "Context": origin.rule.context,
        "Sequences start with BOS": origin.rule.bos,
    }
    load_arguments = ", ".join(json.dumps(part) for part in (repo, subfolder) if part)
    options = "".join(f", {key}={json.dumps(value)}" for key, value in version.items())
    options += ", processing=sae.processing" if sae.processing else ""
    title = "Transcoder" if sae.is_transcoder else "Sparse autoencoder"
    lines = [
        "---",
        "library_name: hooked-sae",
        "tags: [sparse-autoencoder, interpretability]",
        # The Hub rejects a base model that is not a full repository name.
        *([f"base_model: {name}"] if name and REPO_ID.fullmatch(name) else []),
        "---",
        f"# {'Crosscoder' if sae.is_crosscoder else title} for {_escape_markdown(sae.site)}",
        "",
        "| | |",
        "|---|---|",
        *(f"| {key} | {_escape_markdown(v)} |" for key, v in properties.items() if v is not None),
        "",
        "## Use",
        "",
        "```python",
        "import hooked_sae as hs",
        "",
        f"sae = hs.SAE.load({load_arguments})",
        *([f"model = hs.load_model({json.dumps(name)}{options})"] if name else []),
        "```",
    ]
    if report is not None:
        lines += ["", "## Evaluation", "", "```text", str(report), "```"]
    return "\n".join(lines) + "\n"


def _escape_markdown(value: object) -> str:
    """Names are read from files, and must not be rendered as markup."""
    escaped = html.escape(escape_unprintable(str(value)), quote=False)
    return "".join(f"\\{c}" if c in "\\|[]`*" else c for c in escaped)
