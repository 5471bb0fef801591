from collections.abc import Callable
from typing import Annotated

import typer

from pooldeck import __version__
from pooldeck.cli import (
    access,
    alerts,
    compute,
    entering,
    environments,
    experiments,
    files,
    importing,
    launching,
    node,
    pools,
    registry,
    reports,
    runs,
    schedules,
    secrets,
    server,
    sweeps,
    team,
    usage,
)
from pooldeck.errors import exit_with_one_line


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def add(group: typer.Typer, command: Callable[..., None], name: str | None = None, **settings: bool) -> None:
    """Add a command. Passing `short_help` makes Typer wrap the summary instead of cutting it short."""
    group.command(name, short_help=(command.__doc__ or "").partition("\n")[0], context_settings=settings)(command)


app = new_app()


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pooldeck {__version__}")
        raise typer.Exit


@app.callback()
def pooldeck(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Track experiments, run them on compute pools, and watch each task live. Start with `pooldeck demo`."""


for command in (server.demo, server.up, access.login, access.config, node.agent, launching.benchmark):
    add(app, command)
# Options after the program's name belong to that program, not to `submit`.
add(app, launching.submit, allow_interspersed_args=False)
add(app, entering.exec_, "exec")
add(app, importing.import_, "import")
for report in (
    *(entering.shell, entering.stack, entering.forward, entering.notebook),
    *(experiments.train, experiments.experiments),
    *(
        sweeps.sweep,
        launching.rerun,
        runs.runs,
        reports.show,
        reports.logs,
        files.artifacts,
        files.download,
        runs.export,
    ),
    *(runs.tag, runs.cancel, runs.delete, access.sync, reports.pools, compute.queue, compute.nodes),
    *(compute.gpus, compute.cordon, compute.drain, compute.uncordon, usage.usage, node.doctor, node.install_torch),
    *(team.audit, server.backup, server.restore, server.move_to_postgres),
):
    add(app, report)
env = new_app("Read, lock, check, build and delete environments.")
for verb in (
    environments.inspect,
    environments.lock,
    environments.check,
    environments.build,
    environments.delete,
    environments.prune,
):
    add(env, verb)
app.add_typer(env, name="env")
for noun, purpose, verbs in (
    ("sweeps", "Watch, pause and extend sweeps.", sweeps.COMMANDS),
    (
        "schedule",
        "Run jobs, sweeps and flows at set times or after events.",
        schedules.COMMANDS,
    ),
    ("models", "List, promote and download the registry's models.", registry.COMMANDS),
    ("datasets", "List, promote and download the registry's data sets.", registry.COMMANDS),
    ("user", "Add, change and deactivate users and service accounts.", team.USER_COMMANDS),
    ("project", "Create projects, and set their members and quotas.", team.PROJECT_COMMANDS),
    ("token", "Make, list and revoke tokens.", team.TOKEN_COMMANDS),
    ("pool", "Create, test and change pools.", pools.COMMANDS),
    ("secret", "Keep secrets for a project's tasks.", secrets.COMMANDS),
    ("alerts", "Choose who is told when a run fails or a node is unhealthy.", alerts.COMMANDS),
):
    group = new_app(purpose)
    for name, verb in verbs.items():
        add(group, verb, name)
    app.add_typer(group, name=noun, short_help=purpose)
# A negative priority must not be read as an option.
add(app, compute.priority, ignore_unknown_options=True)
add(app, server.manage, ignore_unknown_options=True, allow_extra_args=True)


def main() -> None:
    with exit_with_one_line():
        app(prog_name="pooldeck")
