"""Read a run's policies from a checkpoint, with all that is needed to play them."""

from __future__ import annotations

import importlib.machinery
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outpace.config import stored
from outpace.config.schema import Settings, parse
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.run.folder import RunFolder
from outpace.run.progress import Progress
from outpace_worker import names
from outpace_worker.errors import UsageError, suggest
from outpace_worker.spec import Spec


@dataclass(frozen=True)
class SavedPolicies:
    network: NetworkSpec
    snapshot: Snapshot
    settings: Settings
    progress: Progress
    sample: bool

    @classmethod
    def read(
        cls, run: str | os.PathLike[str], checkpoint: str | int, encoder: Any
    ) -> SavedPolicies:
        folder = RunFolder(run)
        settings = folder.settings()
        saved = folder.checkpoints.pick(checkpoint)
        model_config = parse(saved.model_config)
        if model_config["encoder"] is None and encoder is not None:
            raise UsageError("This run was trained with no encoder of its own. Leave encoder out.")
        if isinstance(encoder, str):
            encoder = names.load(encoder, "encoder")
        elif model_config["encoder"] is not None and encoder is None:
            name = settings.get("encoder") or model_config["encoder"]
            encoder = _named_encoder(name, folder.path)
        network = NetworkSpec.of(saved.snapshot.normalizer.spec, Settings.of(model_config), encoder)
        # The best checkpoint has no counters of its own.
        counted = saved if saved.progress.steps else folder.checkpoints.latest() or saved
        whole = Settings.of(settings | model_config)
        return cls(network, saved.snapshot, whole, counted.progress, saved.sample)

    def only(self, name: str | None) -> SavedPolicies:
        """One policy. The name may be None if there is only one."""
        if name is not None:
            require_policy(self.network.spec, name)
        if not self.network.policies:
            return self
        if name is None:
            raise UsageError(
                f"The run has the policies {', '.join(self.network.policies)}. "
                "Name one with --policy NAME, or policy= in Python."
            )
        return SavedPolicies(
            self.network.policies[name], self.snapshot.policies[name],
            self.settings.for_policy(name), self.progress.policies.get(name, Progress()),
            self.sample,
        )  # fmt: skip


def require_policy(spec: Spec, name: str, where: str = "") -> None:
    if name not in (known := spec.policy_names):
        choices = f"Choose from {', '.join(known)}." if spec.policies else "Leave the name out."
        raise UsageError(
            f"There is no policy {name!r}{where}.{suggest(str(name), known)} {choices}"
        )


def _named_encoder(name: str, folder: Path) -> Any:
    """Load the encoder. A run folder may be untrusted, so it must name a class outside itself."""
    import torch

    stored.require_code({"encoder": name}, ("encoder",))
    advice = f"If you trust it, pass it yourself: outpace.load(run, encoder={name!r})."
    module = names.split(name)[0]
    files = [os.path.expanduser(module)]
    if not names.is_file(module):
        top = importlib.machinery.PathFinder.find_spec(
            module.split(".")[0], [*sys.path, os.getcwd()]
        )
        inner = module.split(".")[1:]
        roots = top.submodule_search_locations or [] if top else []
        files = (
            [top.origin or ""] if top and not roots else [os.path.join(r, *inner) for r in roots]
        )
    if any(Path(file).resolve().is_relative_to(folder.resolve()) for file in files):
        raise UsageError(f"The run's encoder is code inside its own folder. {advice}")
    found = names.load(name, "encoder")
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise UsageError(f"The run's encoder is not a torch.nn.Module class. {advice}")
    return found
