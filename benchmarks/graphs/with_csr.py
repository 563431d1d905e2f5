from torch_geometric.utils import to_torch_csr_tensor


def convert(edge_index, nodes):
    return to_torch_csr_tensor(edge_index.flip(0), size=(nodes, nodes))
