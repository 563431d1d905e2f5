import demitasse as dm


def ways(case):
    model, inputs = dm.load(case.path), case.inputs()
    return {"run": lambda _: list(model.run(inputs).values())}
