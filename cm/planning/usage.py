"""Which flags a plan reads. Every other flag that the user gave draws a notice, here alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cm import log
from cm.diffusion.options import Spec
from cm.flags import flags_of
from cm.metrics.options import Features
from cm.networks.options import Runtime
from cm.networks.table import driver_of, foreign_flags
from cm.planning.settings import CONFIG, Settings


@dataclass(frozen=True)
class Usage:
    """An allowlist: a flag is used only if one of `groups` declares it and `idle` lacks it.

    `idle` maps a flag to the end of the sentence "--flag has no effect ...". `warnings` are about
    flags that do have an effect, though hardly the intended one.
    """

    groups: tuple[type, ...] = ()
    idle: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def __or__(self, other: "Usage") -> "Usage":
        idle = {**self.idle, **other.idle}
        return Usage(self.groups + other.groups, idle, self.warnings + other.warnings)

    def without(self, names: Iterable[str], reason: str, *, when: object = True) -> "Usage":
        return self | Usage(idle=dict.fromkeys(names, reason)) if when else self

    def only_for(self, group: type, reader: str, reason: str) -> "Usage":
        """Without those flags of `group` whose `only` names other readers."""
        unread = (n for n, item in flags_of(group).items() if item.only and reader not in item.only)
        return self.without(unread, reason)

    def __contains__(self, name: str) -> bool:
        declared = flags_of(*self.groups).get(name)
        return declared is not None and not declared.inert and name not in self.idle

    def notices(self, settings: Settings, otherwise: str = "here") -> list[str]:
        """`otherwise` is the reason for a flag that no group declares."""
        found = []
        for name, value in settings.given.items():
            item = settings.known[name]
            # A run's own config.json may spell out defaults, which nobody chose.
            if name in self or (settings.origin(name) == CONFIG and value == item.default):
                continue
            reason = f"({item.help})" if item.inert else self.idle.get(name, otherwise)
            found.append(f"--{name} has no effect {reason}.")
        return found

    def report(self, settings: Settings) -> None:
        for text in self.notices(settings):
            log.notice(text)
        for text in self.warnings:
            log.warn(text)


def of_model(spec: Spec) -> Usage:
    """The flags that describe a model, less those of other preconditioners and networks."""
    usage = Usage((Spec,)).only_for(Spec, spec.form, "on this model")
    usage = usage.without(["predict_xstart"], "on this model", when="prediction" not in usage)
    usage = usage.without(["noise_schedule"], "on a model with a table of betas", when=spec.betas)
    usage = usage.without(foreign_flags(spec.network), f"on the {spec.network} network")
    usage = usage.without(["text_length"], "without --text_encoder", when=not spec.text_encoder)
    return usage | Usage(idle=driver_of(spec.network).idle(spec))


def of_runtime(runtime: Runtime, on_gpu: bool) -> Usage:
    unheeded = runtime.use_fp16 and runtime.wanted_precision(on_gpu) != "fp16"
    usage = Usage((Runtime,)).without(["deterministic", "graphs"], "on a CPU", when=not on_gpu)
    return usage.without(["use_fp16"], "on a CPU; --precision fp16 forces it", when=unheeded)


def of_features(features: Features) -> Usage:
    return Usage((Features,)).only_for(
        Features, features.features, f"with --features {features.features}"
    )
