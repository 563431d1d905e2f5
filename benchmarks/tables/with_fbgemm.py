"""With its default checks of the indices, and without any."""

from fbgemm_gpu import split_table_batched_embeddings_ops_training as fb

from benchmarks.tables.steps import EPS, LR, shapes_of, training_step


def ways(case):
    found = {}
    for checks in fb.BoundsCheckMode.WARNING, fb.BoundsCheckMode.NONE:
        module = fb.SplitTableBatchedEmbeddingBagsCodegen(
            [
                (*shape, fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU)
                for shape in shapes_of(case)
            ],
            optimizer=fb.OptimType[f"EXACT_{case.optimizer.upper()}"],
            weights_precision=fb.SparseType[case.dtype.replace("float", "FP")],
            learning_rate=LR,
            eps=EPS,
            bounds_check_mode=checks,
        )
        step = training_step(case, module, module.split_embedding_weights())
        found[f"bounds check {checks.name.lower()}"] = step
    return found
