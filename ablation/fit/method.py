"""A whole fit. Each stage has a module of its own, and does not do again what the work folder holds."""

from ablation.documents.fit import FitDocument
from ablation.fit.calibration import calibrate
from ablation.fit.choosing import choose
from ablation.fit.encodings import EncodingCache
from ablation.fit.inputs import FitInputs
from ablation.fit.pricing import price
from ablation.fit.proof import prove
from ablation.fit.results import Results
from ablation.fit.work import WorkFolder
from ablation.fit.writing import encode


def fit(inputs: FitInputs, work: WorkFolder, results: Results) -> FitDocument:
    """The closest stock file for each goal, with its proof."""
    calibration = calibrate(inputs.parent, inputs.text.calibration, work, inputs.memory)
    encodings = EncodingCache(inputs.parent, calibration, work)
    if goals := results.unwritten:
        prices = price(inputs, encodings, work)
        plans = choose(inputs, goals, prices, encodings, work)
        encode(inputs, plans, encodings)
    return prove(inputs, encodings, work, results)
