import demitasse as dm


def ways(case):
    model = dm.load(case.path)
    return {"run": case.way(lambda inputs: list(model.run(inputs).values()))}
