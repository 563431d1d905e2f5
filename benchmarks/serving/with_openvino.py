from benchmarks.models.with_openvino import request_of


def ways(case):
    try:
        request = request_of(case.path)
    except RuntimeError as error:
        print(f"OpenVINO cannot load {case.name}: {str(error).strip().splitlines()[-1]}")
        return {}
    return {"latency": case.way(lambda inputs: request.infer(inputs, share_inputs=True).to_tuple())}
