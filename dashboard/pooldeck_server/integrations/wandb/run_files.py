"""Takes the files of a run. Those that W&B's client writes itself may hold secrets, so none is stored as it came."""

import io
from functools import partial
from typing import IO, Any

from pooldeck.protocol import limits, sources
from pooldeck.protocol.names import check_file_name
from pooldeck.protocol.records import storable
from pooldeck_server.integrations.trackers import describing, files, recording
from pooldeck_server.integrations.trackers.models import ClientRun
from pooldeck_server.integrations.trackers.requests import field, parse
from pooldeck_server.integrations.wandb import calls, media, signed_urls
from pooldeck_server.integrations.wandb.calls import Call, Json
from pooldeck_server.team.accounts.caller import Caller
from pooldeck_server.tracking.files.models import Artifact
from pooldeck_server.tracking.runs import selectors as runs

METADATA, PACKAGES = "wandb-metadata.json", "requirements.txt"
# The run has all of their content already.
_REPEATS = ("output.log", "config.yaml", "wandb-summary.json")


def upload_addresses(call: Call) -> Json:
    client_run = call.client_run("run")
    runs.require_change(call.caller, client_run.run, "add files to")
    names = [field({"files": one}, "files", str) for one in call.get("files", list)[: limits.FILES_IN_FOLDER]]
    sign = partial(signed_urls.make, call.request, call.caller, signed_urls.UPLOAD, run=client_run.pk)
    found = [{"name": name, "uploadUrl": sign(path=name[: limits.FILE_NAME_CHARS + 1])} for name in names]
    return {"createRunFiles": {"runID": str(client_run.pk), "uploadHeaders": [], "files": found}}


def receive(caller: Caller, client_run: ClientRun, path: str, body: IO[bytes]) -> None:
    path = check_file_name(path.replace("\\", "/"))
    if path in _REPEATS:
        return
    if path == METADATA:
        given = parse(body.read(limits.MIB), dict, METADATA)
        recording.write(client_run, partial(_describe, given))
    elif path.startswith(media.FOLDERS):
        files.add(caller, client_run.run, path, body, Artifact.Kind.MEDIA)
        media.settle(caller, client_run)
    elif path == PACKAGES or (path.startswith(("code/", "diff")) and path.endswith((".py", ".patch", ".ipynb"))):
        text = body.read(sources.TOTAL_BYTES + 1)
        masked = (
            describing.masker_for(client_run)
            .code(text.decode(errors="surrogateescape"))
            .encode(errors="surrogateescape")
        )
        files.add(caller, client_run.run, path, io.BytesIO(masked) if len(text) <= sources.TOTAL_BYTES else body)
    else:
        files.add(caller, client_run.run, path, body)


def _describe(given: Json, client_run: ClientRun) -> None:
    assert client_run.attempt is not None
    masker, assembly = describing.masker_for(client_run), recording.assembly_for(client_run)
    known_count, git = len(masker.values), field(given, "git", dict, {})

    def text(owner: Any, name: str) -> str:
        return masker.text(field(owner, name, str, ""))[:1000]

    words = [
        field(given, "codePathLocal", str, "") or field(given, "program", str, ""),
        *map(str, field(given, "args", list, [])[:4096]),
    ]
    provenance = {
        "command": [storable(word)[:10_000] for word in masker.command(words)],
        "work_dir": text(given, "root"),
    }
    provenance |= {
        "host": text(given, "host"),
        "platform": text(given, "os"),
        "python": text(given, "python").removeprefix("CPython "),
    }
    provenance["git"] = {"commit": text(git, "commit"), "remote": text(git, "remote")} if git.get("commit") else None  # type: ignore[assignment]
    # The client sends this file again when it learns more.
    if not client_run.run.provenances.filter(recorded_at=client_run.attempt.origin).exists():
        assembly.describe(provenance=provenance)
    if not client_run.has_joined and (cards := field(given, "gpu_nvidia", list, [])[: limits.GPUS_PER_NODE]):
        gpus = [
            {
                "uuid": text(one, "uuid"),
                "index": index,
                "model": text(one, "name"),
                "memory_bytes": field(one, "memoryTotal", int, 0) or None,
            }
            for index, one in enumerate(cards)
        ]
        assembly.describe(gpus=gpus)
    recording.store(client_run, *assembly.take())
    describing.remember_secrets(client_run, masker, known_count)
    client_run.save(update_fields=["state"])


def listing(call: Call) -> Json:
    run, names = call.client_run("name").run, [str(name) for name in call.get("fileNames", list, [])[:500]]
    found = run.artifacts.exclude(kind=Artifact.Kind.IMAGE).exclude(
        kind=Artifact.Kind.MEDIA, name__startswith="tables/"
    )
    found = (
        found.exclude(kind=Artifact.Kind.MEDIA, name__endswith=".jsonl").select_related("blob").order_by("name", "pk")
    )
    page, info = call.page(chosen := found.filter(name__in=names) if names else found, "fileLimit", "fileCursor")  # type: ignore[arg-type,var-annotated]
    nodes = []
    for one in page:
        url = signed_urls.make(call.request, call.caller, signed_urls.DOWNLOAD, file=one.pk)
        nodes.append(
            {"id": str(one.pk), "name": one.name, "url": url, "directUrl": url, "sizeBytes": one.blob.size_bytes}
        )
        nodes[-1] |= {"mimetype": one.media_type, "updatedAt": one.logged_at.isoformat(), "md5": ""}
    return {
        "project": {
            "internalId": "",
            "run": {"fileCount": len(chosen), "files": {"edges": calls.edges(nodes), "pageInfo": info}},
        }
    }
