"""What --help and the flag reference say of each flag, and of the default that a run gets."""

from cm.cli.commands import COMMANDS, Command
from cm.diffusion.options import Spec
from cm.flags import Flag, flags_of, spell
from cm.methods.table import METHODS
from cm.planning.presets import FAMILIES

_FROM_DATA, _FROM_LENGTH = "chosen from the data", "follows the run's length"
_FOR_TASK, _FOR_MODEL = "chosen for segmentation", "chosen for the starting model"
_BY_METHOD = "set by the method"

# The planner decides these, so their fields' own defaults would mislead. A test compares the
# help with the flags of real runs.
_CHOSEN = {
    _FROM_DATA: """image_size total_training_steps global_batch_size microbatch lr num_channels
        channel_mult num_res_blocks attention_resolutions num_heads num_head_channels patch_size
        norm_groups depth width""",
    _FROM_LENGTH: """pretrain_steps lr_warmup_steps save_interval preview_interval midtrain_steps
        tangent_warmup_steps val_interval consistency_steps critic_warmup_steps alpha_steps""",
    "0.3 with transport, 0.15 with scm, else 0.6": "tune_lr_scale",
    "transport, or dmd where that does not suit the data": "training_mode",
    "2 with transport at 32x32, and more for larger pictures; else 80": "sigma_max",
    "muon": "optimizer",
    "0.99": "adam_beta2",
    "0.5, or 0 with another schedule": "lr_decay",
    "1.4 for a run's own teacher of classes, else 1": "guidance_scale",
    "0.1 where guidance will need it, else 0": "label_dropout",
    "0.1 with transport, else 0.5; twice that on latents": "sigma_data",
    "0.06 with transport, 0.3 with dmd, else 1.5; twice that on latents": "sigma_mid",
    "noise, or v in a flow": "prediction",
    "adm, or dit for text and for latents on a GPU": "network",
}
_OF_A_BASE = """optimizer lr adam_beta2 weight_decay lr_decay lr_scheduler lr_warmup_steps
    max_grad_norm ema_rate save_interval preview_interval framing training_mode prediction
    total_training_steps global_batch_size image_size random_flip pretrain_steps lora_targets"""
_OF_COMMAND = {
    "segmentation_train": {
        _FOR_TASK: """sigma_data sigma_log_mean sigma_log_std sigma_mid tune_log_mean tune_log_std
            tune_lr_scale eval_interval""",
        "edm": "training_mode",
    },
    "subject_train": {_FOR_MODEL: _OF_A_BASE},
    "text_to_image_train": {_FOR_MODEL: _OF_A_BASE},
}


def arguments(command: Command) -> str:
    places = [f"[{name.upper()}]" for name in command.positionals]
    return " ".join(["RUN..."] if command.takes_several else places) + " [--flag value ...]"


def epilog(name: str) -> str | None:
    if not name.endswith("_train"):
        return None
    return (
        "A preset, a starting model or a resumed run takes the place of these defaults. "
        "--dry_run prints what is chosen, and a run's config.json holds every value."
    )


def sections(command: Command) -> dict[str, list[Flag]]:
    """The command's flags by title, each once: the common ones, then the groups."""
    known = flags_of(*command.groups)
    found = {"What most people need": [known.pop(name) for name in command.common]}
    for group in command.groups:
        rest = [known.pop(name) for name in flags_of(group) if name in known]
        found.setdefault(str(group.__doc__), []).extend(rest)
    return {title: items for title, items in found.items() if items}


def value_of(item: Flag) -> str:
    return str(item.kind.__name__).upper().replace("TUPLE", "LIST")


def meaning(item: Flag) -> str:
    text = f"accepted, without effect: {item.help}" if item.inert else item.help
    return f"{text} [{', '.join(filter(None, item.choices))}]" if item.choices else text


def described(command: str, item: Flag) -> str:
    usual = default(command, item)
    return f"{meaning(item)} (default: {usual})" if usual else meaning(item)


def default(command: str, item: Flag) -> str:
    """What a run of `command` gets without the flag. Empty if that is nothing, or in its help."""
    if item.inert:
        return ""
    if command.endswith("_train"):
        return _in_training(command, item)
    if item.name in flags_of(Spec) and Spec in COMMANDS[command].groups:
        return "the checkpoint's"
    return _plain(item.default)


def _in_training(command: str, item: Flag) -> str:
    family = FAMILIES.get(command, {})
    if item.name in family:
        return _plain(item.parse(family[item.name]))
    if item.name == "global_batch_size" and "batch_size" in family:
        return "--batch_size times the ranks"
    for table in (_OF_COMMAND.get(command, {}), _CHOSEN):
        for words, names in table.items():
            if item.name in names.split():
                return words
    readers = [m for m in METHODS.values() if item.name in flags_of(*m.groups) and not family]
    values = {_plain(method.defaults.get(item.name, item.default)) for method in readers}
    return _BY_METHOD if len(values) > 1 else next(iter(values), _plain(item.default))


def _plain(value: object) -> str:
    return "" if value in (None, "", ()) else spell(value)
