"""Warning of a setting that was given, and that nothing in this run can read."""

import warnings

from fslkit._store.folder import FIRST_DEFAULTS
from fslkit.settings import names, own
from fslkit.settings.resolve import SERVED, TASK_SETTINGS, Settings, resolve_settings
from fslkit.split.model.parties import Parties
from fslkit.split.plan import Plan


def warn_of_unread(plan: Plan) -> None:
    values = dict(plan.settings)
    task = values["task"] if str(values["task"]) in TASK_SETTINGS else None
    deciding = {name: values[name] for name in ("preset", "partition")}
    method = "frozen" if values["method"] == "frozen" else None
    usual = dict(resolve_settings(task=task, method=method, **deciding))
    usual["quorum"] = usual["quorum"] if plan.clients else SERVED["quorum"]
    for name, why in (
        _beyond_the_task(values, isinstance(plan.task.client, Parties)) | _beyond_the_method(plan)
    ).items():
        value, decided = values[name], plan.task.decided.get(name)
        defaults = (None, usual.get(name), FIRST_DEFAULTS.get(name), decided)
        if not any(type(value) is type(default) and value == default for default in defaults):
            warnings.warn(f"Setting {name} has no effect: {why}.", stacklevel=3)


def _beyond_the_task(values: dict[str, object], is_vertical: bool) -> dict[str, str]:
    theirs, declared = names.users_own("task", values["task"]), own.declared_by(values)
    unread = dict.fromkeys(
        values.keys() - Settings.model_fields.keys() - declared.keys(),
        "it belongs to a task, method, scheduler or rule that this run does not use, or is given "
        "as an instance",
    )
    if theirs is not None and own.takes_settings("task", theirs):
        return unread
    for task, model in TASK_SETTINGS.items():
        if task != values["task"]:
            unread |= dict.fromkeys(model.model_fields, f"it belongs to the {task} task")
    if theirs is not None:
        unread["cut"] = "your task has made its own cut. Move that, or give a cut for each client"
    if values["task"] in ("images", "text", "table") and not is_vertical:
        del unread["cut"]  # the speech task declares it
    if isinstance(values["cut"], list | dict):
        unread.pop("cut", None)  # any task may have one for each client
    if values["task"] in ("images", "table"):
        del unread["label_column"]  # the text task declares it
    if is_vertical and theirs is None:
        unread |= dict.fromkeys(("cut", "image_model"), "each party has a small network of its own")
    if theirs is not None and "data" not in own.keywords("task", theirs):
        unread["data"] = "this task brings its own"
    return {name: why for name, why in unread.items() if name not in declared}


def _beyond_the_method(plan: Plan) -> dict[str, str]:
    roles, settings = plan.roles, plan.settings
    has_momentum = settings.averaging in ("fedavgm", "fedadam")
    is_own_rule = names.users_own("averaging", settings.averaging) is not None
    cases = {
        ("averaging", "weighting", "reset_optimizer"): (
            not roles.method.averages,
            f"method {roles.name} averages nothing",
        ),
        ("gradient_codec", "sync_codec", "clip_norm", "proximal_mu", "averaging", "rho"): (
            roles.method.sends_once,
            f"under method {roles.name} clients learn nothing",
        ),
        ("max_kept_mb",): (not roles.method.sends_once, "method is not frozen"),
        ("rho", "quorum", "sync_codec", "proximal_mu", "averaging", "weighting"): (
            roles.is_vertical,
            "a vertical run has no rounds, and averages nothing",
        ),
        ("combine", "party_dropout"): (
            not isinstance(plan.task.client, Parties),
            "this run is not vertical",
        ),
        ("local_updates",): (not roles.splits, f"method {roles.name} has no exchanges"),
        ("averaging_lr", "averaging_momentum"): (
            not (has_momentum or is_own_rule),
            "averaging is neither fedavgm nor fedadam",
        ),
        ("grace_seconds",): (
            settings.quorum == 1 and bool(plan.clients),  # a server also waits so at its end
            "with quorum=1 a round waits for every live client",
        ),
        ("quorum",): (bool(settings.buffer_size and plan.clients), "with buffer_size nobody waits"),
        ("personal",): (not roles.method.averages, f"method {roles.name} averages nothing"),
        ("in_flight",): (not roles.waits, f"method {roles.name} waits for no gradient"),
        ("dp_delta", "dp_clip", "dp_seed"): (not settings.dp_epsilon, "dp_epsilon is unset"),
        ("trim_ratio",): (settings.averaging != "trimmed_mean", "averaging is not trimmed_mean"),
        ("dirichlet_alpha",): (
            settings.partition not in ("dirichlet", "sizes"),
            "partition is not dirichlet or sizes",
        ),
        ("labels_per_client",): (settings.partition != "labels", "partition is not labels"),
        ("local_steps",): (bool(settings.local_epochs), "local_epochs takes its place"),
        ("momentum",): (settings.optimizer != "sgd", "optimizer is not sgd"),
        ("weight_decay",): (callable(settings.optimizer), "optimizer is your own function"),
        ("lr",): (
            settings.lr not in (settings.client_lr, settings.server_lr),
            "client_lr and server_lr are both given",
        ),
    }
    return {name: why for group, (holds, why) in cases.items() if holds for name in group}
