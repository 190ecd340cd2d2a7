"""Why a model's published robust accuracy does not come back."""

import numpy as np

from robustgap.store.audits import AuditedModel

# The usual mistakes, by how many times smaller they make the radius in pixels.
CAUSES = {
    (1.75, 2.3): "That fits an eps that was applied to images in [-1, 1].",
    (2.8, 5.6): "That fits an eps that was applied after normalisation, which divides the images "
    "by their std, and so makes the attack about 4 times weaker.",
    (16, np.inf): "That fits an eps in other units, such as one that was divided by 255 twice, or "
    "applied to pixels from 0 to 255. The claim may also be the clean accuracy.",
}


def interval(accuracy: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval of an accuracy, in percent."""
    from scipy.stats import binomtest  # takes half a second, which only an audit's page should pay

    low, high = binomtest(round(accuracy * images / 100), images).proportion_ci(method="wilson")
    return 100 * low, 100 * high


def accuracy_by_radius(model: AuditedModel) -> tuple[np.ndarray, np.ndarray]:
    """The sample's curve, stretched to meet the accuracies of all images at 0 and at eps."""
    assert model.curve is not None
    summary, radii, sampled = (
        model.summary,
        *map(np.array, (model.curve.radii, model.curve.accuracies)),
    )
    at_eps = np.interp(summary.eps, radii, sampled)
    # Where the sample has no image to lose, it says nothing about the shape of the curve.
    below = np.interp(radii, [0, summary.eps], [summary.clean, summary.robust])
    if sampled[0] > at_eps:
        below = np.interp(sampled, [at_eps, sampled[0]], [summary.robust, summary.clean])
    above = sampled * (summary.robust / at_eps if at_eps else 0)
    return radii, np.where(radii <= summary.eps, below, above)


def radius_of_claim(model: AuditedModel) -> float | None:
    """The eps at which the model has the claimed accuracy, if the curve reaches it."""
    if model.claimed is None or model.curve is None:
        return None
    radii, accuracies = accuracy_by_radius(model)
    if not accuracies[-1] <= model.claimed <= accuracies[0]:
        return None
    at = int(np.argmax(accuracies <= model.claimed))
    around = [at, max(0, at - 1)]
    return float(np.interp(model.claimed, accuracies[around], radii[around]))


def explain_claim(model: AuditedModel) -> str:
    summary, claimed = model.summary, model.claimed
    assert claimed is not None
    start, radius = f"The claimed {claimed:g}%", radius_of_claim(model)
    low, high = interval(summary.robust, summary.images)
    if low <= claimed <= high:
        return f"{start} is inside the interval, so it comes back."
    if claimed > interval(summary.clean, summary.images)[1]:
        return (
            f"{start} is above the clean accuracy of {summary.clean:.1f}%, so no eps gives it. "
            "Check the weights, the normalisation and the order of the classes."
        )
    if radius is None and claimed < summary.robust:
        return f"{start} is lower than the accuracy at every eps that was tried."
    if not radius:
        return f"{start} is about the clean accuracy, at eps 0. {CAUSES[16, np.inf]}"
    ratio, shown = summary.eps / radius, f"{radius:.2g}"
    if summary.norm == "linf":
        shown += f" ({255 * radius:.2g}/255)"
    text = f"{start} is this model's accuracy at about eps {shown}, "
    if ratio < 1:
        return f"{text}which is {1 / ratio:.1f} times larger. Check the claim's eps and norm."
    causes = [cause for (least, most), cause in CAUSES.items() if least <= ratio <= most]
    low, high = interval(summary.pgd, summary.images)
    if low <= claimed <= high:
        causes = [f"It agrees with {summary.pgd_name}, so it probably comes from that attack."]
    cause = causes[0] if causes else "That ratio fits no usual mistake."
    return f"{text}which is {ratio:.1f} times smaller. {cause}"
