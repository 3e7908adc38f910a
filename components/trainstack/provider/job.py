"""A run on a target whose jobs our provider submits."""

from secrets import token_hex

from trainstack.provider.handler import Call
from trainstack.provider.run import RunHandler, dump_handle, handle_of, is_known, refuse_rival
from trainstack.provider.wire import Properties, reveal
from trainstack.targets.client import Handle, State, connect
from trainstack.targets.submission import Submission, SubmittingClient


class JobHandler(RunHandler):
    def preview(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        if not is_known(news):
            return {}
        refuse_rival(news)
        return {"handle": dump_handle(handle_of(state, news), news)}

    def apply(self, call: Call, state: Properties, olds: Properties, news: Properties) -> Properties:
        refuse_rival(news)
        handle, claim, client = handle_of(state, news), state.get("claim") or token_hex(8), connect(news["site"])
        assert isinstance(client, SubmittingClient)
        if state.get("status", {}).get("state") != State.COMPLETED:
            client.apply(_submission(handle, claim, news), _submission(handle, claim, olds) if olds else None)
        status = client.observe(handle).or_recorded(state.get("status"))
        return {"handle": dump_handle(handle, news), "claim": claim, "status": status.dump()}


def _submission(handle: Handle, claim: str, inputs: Properties) -> Submission:
    secrets = {name: str(value) for name, value in reveal(inputs.get("secrets", {})).items()}
    return Submission(handle, inputs["ledger"], claim, inputs["scheduling"], inputs["request"], secrets)
