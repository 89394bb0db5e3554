"""Say how learning is going, with the evidence and the next thing to try."""

from __future__ import annotations

from outpace.config.schema import Config, applies
from outpace.run.learning_record import CONVERGED, IMPROVING, STALLED, TOO_EARLY
from outpace.stalls.evidence import Evidence

Finding = dict[str, str]

_HIDDEN_STATE = 0.4  # The past removes at least this share of the error. See `memory.py`.
_AT_BOUNDS = 0.8


def judge(
    evidence: Evidence, config: Config, explained_by_past: float
) -> tuple[str, list[Finding]]:
    needs_memory = explained_by_past >= _HIDDEN_STATE
    if evidence.has_found_no_reward or evidence.is_at_chance or needs_memory:
        findings = [_memory(explained_by_past, config)] if needs_memory else []
        findings += _causes(evidence)
        return STALLED, findings or [_at_chance(evidence)]
    if evidence.is_rising:
        return IMPROVING, [_more_steps()]
    return CONVERGED if evidence.is_flat and evidence.has_learnt else TOO_EARLY, []


def _causes(evidence: Evidence) -> list[Finding]:
    record, findings = evidence.record, []
    if evidence.has_found_no_reward or (evidence.has_sparse_rewards and not record.last_paid_at):
        findings.append(_no_reward(evidence))
    if evidence.has_endless_episodes:
        findings.append(_endless(evidence))
    if (share := evidence.recent.share_at_bounds()) > _AT_BOUNDS:
        findings.append(_action_bounds(share))
    return findings


def _finding(kind: str, evidence: str, fix: str) -> Finding:
    return {"kind": kind, "evidence": evidence, "fix": fix}


def _no_reward(evidence: Evidence) -> Finding:
    return _finding(
        "no_reward",
        f"No reward has been seen since step {evidence.record.last_paid_at:,}, apart from costs."
        if evidence.record.last_paid_at
        else f"No reward was ever seen in {evidence.steps:,} steps, apart from costs.",
        "Check that the env can pay one. Then reward progress, or start episodes nearer the goal.",
    )


def _endless(evidence: Evidence) -> Finding:
    longest = evidence.record.longest_episode
    return _finding(
        "endless_episodes",
        f"Some episodes never end, though the others take at most {longest:,} steps."
        if longest
        else "No episode has ended.",
        "Give them a time limit with --set max_episode_steps=N.",
    )


def _memory(share: float, config: Config) -> Finding:
    recurrent = "--set recurrent=true, or " if applies("recurrent", config.algo) else ""
    return _finding(
        "memory",
        "The observation seems to need a memory: earlier observations explain "
        f"{share:.0%} of what the current one cannot about the rewards.",
        f"Try {recurrent}--set frame_stack=4.",
    )


def _action_bounds(share: float) -> Finding:
    return _finding(
        "action_bounds",
        f"{share:.0%} of the action values sit at their bounds.",
        "Check that the action space is wide enough, and in the units that the env expects.",
    )


def _at_chance(evidence: Evidence) -> Finding:
    assert evidence.returns is not None
    return _finding(
        "at_chance",
        f"Recent episodes got {evidence.returns.mean:,.6g}, no better than random play.",
        "More steps may help. Check that actions change the reward, and that the observation shows "
        "what matters. `outpace check ENV` finds common bugs.",
    )


def _more_steps() -> Finding:
    return _finding(
        "more_steps",
        "The last quarter of the run was clearly better than the one before.",
        "More steps would help. Once the run has ended: `outpace resume RUN --steps N`.",
    )
