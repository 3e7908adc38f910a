"""A run on a target whose jobs our provider submits."""

from secrets import token_hex

from trainstack.provider.handler import Call
from trainstack.provider.run import RunHandler, dump_handle, handle_of, is_known, observe, refuse_rival
from trainstack.provider.wire import UNKNOWN, Properties, reveal
from trainstack.runs.model import Handle, State, connect
from trainstack.targets.submission import Submission, SubmittingClient


class JobHandler(RunHandler):
    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        if not is_known(news):
            return {}
        handle = handle_of(state, news)
        _rehearse(call, state, _submission(handle, "", news), previewing=True)
        return {"handle": dump_handle(handle, news)}

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        handle, claim, client = handle_of(state, news), state.get("claim") or token_hex(8), connect(news["site"])
        assert isinstance(client, SubmittingClient)
        if state.get("status", {}).get("state") != State.COMPLETED:
            _rehearse(call, state, _submission(handle, claim, news), previewing=False)
            client.apply(_submission(handle, claim, news), _submission(handle, claim, olds) if olds else None)
        status = client.observe(handle).or_recorded(state.get("status"))
        return {"handle": dump_handle(handle, news), "claim": claim, "status": status.dump()}


def _rehearse(call: Call, state: Properties, job: Submission, previewing: bool) -> None:
    """Before the old job is stopped for one that could never start."""
    client = connect(job.handle.site)
    assert isinstance(client, SubmittingClient)
    refuse_rival(job.handle.site, job.handle.name, job.handle.fingerprint, job.ledger)
    seen = observe(state) if state else None
    if not job.handle.suspended and not (seen and seen.state is State.COMPLETED):
        client.rehearse(job, call.warn_once, previewing)


def _submission(handle: Handle, claim: str, inputs: Properties) -> Submission:
    secrets = {name: str(value) for name, value in reveal(inputs.get("secrets", {})).items()}
    extras = {key: value for key, value in reveal(inputs.get("extras", {})).items() if value != UNKNOWN}
    extras |= {key: inputs[key] for key in ("script", "after") if key in inputs}
    return Submission(handle, inputs["ledger"], claim, inputs["scheduling"], inputs["request"], secrets, extras)
