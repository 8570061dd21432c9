import numpy as np

def instruction_sets() -> list[str]: ...
def improve(instruction_set: int, score: np.ndarray, out: np.ndarray, /) -> None: ...
def accumulate(
    instruction_set: int,
    components: int,
    dims: int,
    balance: float,
    cut: float,
    coefficients: np.ndarray,
    screen: np.ndarray,
    peaks: np.ndarray,
    gaussians: np.ndarray,
    factors: np.ndarray,
    row_type: str,
    rows: np.ndarray,
    weights: np.ndarray,
    mass: np.ndarray,
    sums: np.ndarray,
    score: np.ndarray,
    /,
) -> float: ...
