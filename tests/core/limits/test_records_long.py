"""A script with little memory to spare exceeds each limit of what it may log, and loses only that."""

import pytest

import pooldeck
from tests.support.limits import SPARE_BYTES, rows_without_a_case

PREAMBLE = f"""
import functools, os, pathlib, resource
resource.setrlimit(resource.RLIMIT_DATA, [{SPARE_BYTES}] * 2)

def sparse(name, size_bytes, start=b""):
    with open(name, "wb") as file:
        file.write(start), file.truncate(size_bytes)
    return pathlib.Path(name)

def folder(name, count):
    os.mkdir(name)
    for number in range(count):
        open(f"{{name}}/{{number}}", "w").close()
    return name

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108000000003a7e9b550000000a49444154789c636000000002000148afa471"
    "0000000049454e44ae426082"
)
run = pooldeck.init(name="n" * 300)
"""


def media(client, run):
    return client.media(run, "x")


def no_media(client, run):
    return not media(client, run)


def only_later(_, run):
    return list(run["summary"]) == ["later"]


# Each key is the start of a row in the docs. A case has a statement, and a check of what is stored.
CASES = {
    "Name of a metric": ("run.log({'x' * 251: 1})", only_later),
    "Metric names in a run": (
        "run.log({'later': 0}), run.log({f'm{n}': 1 for n in range(100_100)})",
        lambda _, run: len(run["summary"]) == 100_000,
    ),
    "Nesting of metrics": ("run.log(functools.reduce(lambda inner, _: {'a': inner}, range(5000), 1))", only_later),
    "Step": ("run.log({'x': 1}, step=2**60)", lambda client, run: client.series(run, "x")[0]["step"] == 0),
    "Parameters of a run": (
        "run.update({f'p{n}': n for n in range(100_000)})",
        lambda _, run: len(run["params"]) == 10_000,
    ),
    "Name of a run": ("pass", lambda _, run: len(run["name"]) == 200),
    "Notes": ("run.update(notes='y ' * 10**7)", lambda _, run: len(run["notes"]) == 100_000),
    "Tags": ("run.update(tags=['x' * 501, *map(str, range(200))])", lambda _, run: len(run["tags"]) == 100),
    "Name of a file": ("run.log_file(sparse('f', 1), 'x' * 1001)", lambda client, run: not client.artifacts(run)),
    "A text": ("run.log_text('x', 'y ' * 10**7)", lambda client, run: len(media(client, run)[0]["text"]) == 250_000),
    "A table's width": ("run.log_table('x', [list(range(1001))])", no_media),
    "A table's cells": (
        "run.log_table('x', [{'a': 'y ' * 10**7}])",
        lambda client, run: len(client.table(run, "x")[0]["a"]) == 100_000,
    ),
    "A table": (
        "run.log_table('x', iter(lambda: [1], None), columns=['a'])",
        lambda client, run: media(client, run)[0]["row_count"] == 5_000_000,
    ),
    "A histogram": ("run.log_histogram('x', [1, 2], bins=10**9)", no_media),
    "Images in a list": ("run.log_image('x', [PNG] * 1001)", lambda client, run: len(media(client, run)) == 1000),
    "Audio or video": (
        "run.log_video('x', sparse('v.mp4', 3 * 2**30, b'0000ftypisom')), run.log_html('x', sparse('p.html', 2**30))",
        no_media,
    ),
    "Classes of a confusion": ("run.log_confusion_matrix('x', range(100_000), range(100_000))", no_media),
    "Caption": (
        "run.log_image('x', PNG, caption='y' * 10**6)",
        lambda client, run: len(media(client, run)[0]["caption"]) == 1000,
    ),
    "Files in a logged folder": (
        "run.log_file(folder('many', 10_001))",
        lambda client, run: not client.artifacts(run),
    ),
    "Files of a version": (
        "run.log_model(folder('model', 10_001), 'net')",
        lambda client, _: not client._api.get("registry/entries/")["results"],
    ),
    "Log line": (
        "print('y ' * 10**7)",
        lambda client, run: (
            max(len(line["text"]) for line in client._api.get(f"runs/{run['id']}/logs/")["results"]) == 8192
        ),
    ),
}
# These rows have no case here. The first kind takes gigabytes or hours to reach.
WITHOUT_A_CASE = (
    "Media records",
    "Files and images",
    "Undelivered",
    "Log of",
    "What one attempt adds",
    "Builds of one",
)
WITHOUT_A_CASE += ("[Kept batches]", "Runs that one process")
# The second needs a repository, a terminal or a sender of its own.
WITHOUT_A_CASE += (
    "Diff",
    "Source files",
    "Secret values",
    "Wait for a paused",
    "Rows of a progress",
    "An attempt's facts",
)
WITHOUT_A_CASE += ("Batch", "Text of a parameter")


def test_each_documented_limit_is_here():
    assert rows_without_a_case(("Tracking", "Records"), *CASES, *WITHOUT_A_CASE) == []


@pytest.mark.parametrize("limit", CASES)
def test_the_rest_of_the_run_is_kept(capped, limit):
    statement, check = CASES[limit]
    capped.run_script(f"{PREAMBLE}{statement}\nrun.log({{'later': 7}})", OPENBLAS_NUM_THREADS="1")
    run = capped.newest_run()
    assert (run["state"], run["summary"]["later"]["last"]) == ("completed", 7)
    assert check(pooldeck.Client(capped.url, capped.token), run)
