HARD = ("method=trades", "optimizer=awp", "extra_data=heldout", "keep_epochs=2")


class Killed(BaseException):
    pass


def stop_after(epoch):
    def on_epoch(row):
        if row["epoch"] == epoch:
            raise Killed

    return on_epoch


def weights(run):
    return {path.name: path.read_bytes() for path in (run.folder / "weights").iterdir()}
