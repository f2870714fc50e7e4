import numpy as np

from ablation.fit.calibration import calibrate
from ablation.fit.encodings import EncodingCache
from ablation.fit.work import WorkFolder
from ablation.settings import Settings
from ablation.study import Study
from engine.network import Network
from surgery.model_file import ModelFile
from surgery.model_file.transformed import Transformed


def test_a_transformed_parent_is_calibrated_and_encoded_as_a_file_of_it_would_be(tiny, corpus, tmp_path):
    study, scales = (
        Study(tiny(blocks=2), None, Settings(corpus=corpus, ctx=64, device="cpu")),
        np.geomspace(0.1, 10, 64),
    )
    file, norm, matrix = study.network.file, "blk.1.ffn_norm.weight", "blk.1.ffn_up.weight"
    source = Transformed(file, {norm: lambda values: values * scales, matrix: lambda values: values / scales})
    written = ModelFile.open(tiny(blocks=2, tensors={name: source.values(name) for name in (norm, matrix)}))

    def encoded(parent, name):
        network, work = Network(parent, study.network.ops), WorkFolder(tmp_path / name, 256)
        work.claim()
        cache = EncodingCache(network, calibrate(network, study.windows.take(256), work, 1 << 30), work)
        return cache.edits({matrix: "Q4_0"})[0].packed.tobytes()

    assert encoded(source, "lazy") == encoded(written, "written") != encoded(file, "plain")
