"""Asks Optuna for parameters, for pruning and for importances.

Each question gets a new study that is filled from the database, so any server can ask the next one.
"""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from django.db.models import F, QuerySet

from pooldeck_server.automation.sweeps import spaces
from pooldeck_server.automation.sweeps.models import Sweep, Trial

# A study gets this many of the latest trials and of the best, which bounds the time of a question.
LATEST, BEST = 400, 100
TRIALS_FOR_IMPORTANCE = 5


def _optuna() -> Any:
    # It takes half a second to load, which a server without sweeps need not spend.
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    return optuna


def ranked(sweep: Sweep) -> QuerySet[Trial]:
    """Return the completed trials that have a finite value, the best first."""
    found = sweep.trials.filter(outcome=Trial.Outcome.COMPLETED, value__isnull=False)
    return found.order_by(F("value") * sweep.config.sign, "number")


def _history(sweep: Sweep) -> list[Trial]:
    found = {one.number: one for one in (*ranked(sweep)[:BEST], *sweep.trials.order_by("-number")[:LATEST])}
    return [found[number] for number in sorted(found)]


def ask(sweep: Sweep, count: int) -> list[Trial]:
    """Return the next trials, unsaved."""
    config, numbers = sweep.config, range(sweep.trial_count, sweep.trial_count + count)
    if config.method == "grid":
        points = [spaces.grid_point(config, number) for number in numbers]
        draws = [{one.name: spaces.drawn_for(one, point[one.name]) for one in config.parameters} for point in points]
    else:
        draws = _sampled(sweep, numbers)
        points = [{one.name: spaces.value_of(one, drawn[one.name]) for one in config.parameters} for drawn in draws]
    return [
        Trial(sweep=sweep, number=n, params=point, drawn=drawn)
        for n, point, drawn in zip(numbers, points, draws, strict=True)
    ]


def _sampled(sweep: Sweep, numbers: range) -> list[dict[str, Any]]:
    optuna, space = _optuna(), spaces.space_of(sweep.config)
    study, draws = optuna.create_study(), []
    if sweep.config.method == "bayes":
        study.add_trials(filter(None, (_told(sweep, trial, space) for trial in _history(sweep))))
    for number in numbers:
        # With a seed for each trial, a random sweep does not depend on the order in which its trials end.
        seed = (sweep.seed * 1_000_003 + number) % 2**32
        is_random = sweep.config.method == "random"
        study.sampler = (
            optuna.samplers.RandomSampler(seed)
            if is_random
            else optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        )
        draws.append(study.ask(space).params)
    return draws


def _told(sweep: Sweep, trial: Trial, space: dict[str, Any]) -> Any:
    """Describe a trial to the sampler. One that crashed or diverged counts as the worst, so it is not tried again."""
    optuna, states = _optuna(), _optuna().trial.TrialState
    result: dict[str, Any] = {"state": states.RUNNING}
    if trial.outcome == Trial.Outcome.CANCELLED:
        return None
    if trial.outcome and trial.value is None:
        result = {"state": states.PRUNED}
    elif trial.outcome == Trial.Outcome.PRUNED and trial.value is not None:
        result = {"state": states.PRUNED, "intermediate_values": {trial.rung_count: sweep.config.sign * trial.value}}
    elif trial.outcome and trial.value is not None:
        result = {"state": states.COMPLETE, "value": sweep.config.sign * trial.value}
    return optuna.trial.create_trial(params=trial.drawn, distributions=space, **result)


def should_prune(sweep: Sweep, trial: Trial, values: Sequence[tuple[int, float]]) -> bool:
    """Tell the pruner a trial's values at the rungs that it has newly reached. The caller must save the trial."""
    optuna, pruning = _optuna(), sweep.config.pruning
    assert pruning is not None
    study = optuna.create_study(pruner=optuna.pruners.SuccessiveHalvingPruner(pruning.first, pruning.eta))
    rivals = sweep.trials.filter(rung_count__gt=trial.rung_count).exclude(pk=trial.pk).order_by("-number")
    notes = rivals.values_list("pruner_notes", flat=True)[:LATEST]
    study.add_trials(optuna.trial.create_trial(state=optuna.trial.TrialState.PRUNED, system_attrs=one) for one in notes)
    study.add_trial(optuna.trial.create_trial(state=optuna.trial.TrialState.WAITING, system_attrs=trial.pruner_notes))
    own, is_pruned = study.ask(), False
    for step, value in values:
        own.report(sweep.config.sign * value, step)
        trial.rung_count += 1
        if is_pruned := own.should_prune():
            break
    trial.pruner_notes = study.get_trials(deepcopy=False)[-1].system_attrs
    return is_pruned


def importances(sweep: Sweep) -> dict[str, float]:
    """Return each varied parameter's share in setting the best trials apart, by PED-ANOVA."""
    optuna, space = _optuna(), spaces.space_of(sweep.config)
    valued = [one for one in _history(sweep) if one.value is not None and one.outcome != Trial.Outcome.CANCELLED]
    varied = [name for name in space if len({one.drawn[name] for one in valued}) > 1]
    if len(valued) < TRIALS_FOR_IMPORTANCE or not varied:
        return {}
    # The method needs only an order. A pruned trial comes after those that went further.
    valued.sort(
        key=lambda one: (
            one.outcome == Trial.Outcome.PRUNED and 1000 - one.rung_count,
            sweep.config.sign * (one.value or 0),
        )
    )
    study = optuna.create_study()
    study.add_trials(
        optuna.trial.create_trial(params=one.drawn, distributions=space, value=place)
        for place, one in enumerate(valued)
    )
    with contextlib.suppress(ValueError, ZeroDivisionError):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.1, 3 / len(valued)))
        return {
            name: float(share)
            for name, share in optuna.importance.get_param_importances(
                study, evaluator=evaluator, params=varied
            ).items()
        }
    return {}
