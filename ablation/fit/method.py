"""A whole fit. Each stage has a module of its own, and does not do again what the work folder holds."""

from ablation.documents.fit import FitDocument
from ablation.fit.choosing import choose
from ablation.fit.describing import labelled
from ablation.fit.farm import Farm
from ablation.fit.inputs import FitInputs
from ablation.fit.pricing import price
from ablation.fit.proof import prove
from ablation.fit.replay import describe_encoding
from ablation.fit.results import Results
from ablation.fit.settling import Setbacks
from ablation.fit.weighing import weigh
from ablation.fit.work import WorkFolder
from ablation.fit.writing import calibration_of, encode, finish
from surgery.support.console import begin_stage


def fit(inputs: FitInputs, results: Results, farm: Farm, work: WorkFolder) -> FitDocument:
    """The closest stock file for each goal, with its proof. Nearly every goal is met in the first round."""
    goals, setbacks = list(results.unwritten), Setbacks(inputs, work)
    while goals:
        begin_stage("weigh")
        weighed = weigh(inputs, work)
        begin_stage("price")
        prices = price(inputs, weighed, setbacks.peaks, farm, work)
        plans = labelled(inputs, choose(inputs, goals, prices, setbacks.attempts, farm, work), results.labels())
        begin_stage("encode")
        drafts = encode(inputs, plans, weighed.for_encoding, farm, work)
        calibration = calibration_of(inputs, farm, work)
        for drafted in setbacks.kept(drafts, prices, calibration):
            finish(inputs, drafted, calibration, describe_encoding(inputs, work, weighed, drafted.training))
            goals.remove(drafted.chosen.goal)
    begin_stage("prove")
    return prove(inputs, results, farm, work)
