from helpers import ROOT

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


PLUGINS = ("--config-dir", str(ROOT / "examples/plugins"))
# Between them, these use every setting beyond the paper's, and every kind of plug-in.
RECIPES = {
    "sgd": (
        *("method=trades", "schedule=cosine", "schedule.warmup=0.2", "averaging=ema"),
        *("optimizer.nesterov=true", "optimizer.clip=1", "optimizer.decay_norms=false"),
        *("label_smoothing=0.1", "extra_data=heldout", "extra_data.share=0.7", "aug=cutout"),
        "model.activation=silu",
    ),
    "vit": (
        *("model=tiny_vit", "optimizer=adamw", "lr=1e-3", "schedule=one_cycle"),
        *("method=nfgsm", "regularizer=grad_align", "averaging=ema"),
    ),
    "batch_norm": ("model=tiny_resnet", "method=mart", "regularizer=grad_align"),
    "plugins": (
        *PLUGINS,
        *("dataset=stripes", "model=tiny_cnn", "method=running_targets", "optimizer=rmsprop"),
        *("lr=1e-3", "schedule=polynomial", "aug=noise", "regularizer=squeezing"),
    ),
}
