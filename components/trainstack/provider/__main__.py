import threading

from trainstack.provider.engine import PulumiProcess

engine = PulumiProcess()
if engine.may_delete():  # The server needs the state before it answers, so that is read while the server loads.
    threading.Thread(target=engine.state, daemon=True).start()

from trainstack.provider.server import main  # noqa: E402

main(engine)
