import json

from scripts.estimates.serving import read_runs
from setpoint_tuner.estimating import Precision
from testkit.scenarios.models import CONFIGS

ROWS = """\
model_path,system,gemm_quant_mode,isl,osl,batch_size,tp_size,moe_tp_size,moe_ep_size,silicon_ttft_ms,silicon_tpot_ms
meta-llama/Llama-3.1-70B,h100_sxm,fp8,1000,100,16,4,1,1,200,20
meta-llama/Llama-3.1-70B,h100_sxm,fp8,1000,100,16,4,1,1,300,20
openai/gpt-oss-120b,h200_sxm,bfloat16,1000,100,16,2,2,1,100,10
"""


def test_repeats_are_one_run_and_a_quantized_checkpoint_keeps_its_own_precision(tmp_path):
    (tmp_path / "serving.csv").write_text(ROWS)
    for name, shape in {"Meta-Llama-3.1-70B": "llama3.3-70b", "gpt-oss-120b": "gpt-oss-120b"}.items():
        (folder := tmp_path / "configs" / name).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(CONFIGS[shape]))
    runs = [(run.first_token, run.shard.weights) for run in read_runs(tmp_path)]
    assert runs == [(0.25, Precision.FP8), (0.1, Precision.MXFP4)]
