"""Many texts' word features, as one matrix."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from nlt_dspy.selector.screen.terms import Vocabulary


def term_matrix(vocabulary: Vocabulary, texts: Iterable[str]) -> sparse.csr_array:
    indices, weights = zip(*map(vocabulary.encode, texts), strict=True)
    starts, shape = np.cumsum([0, *map(len, indices)]), (len(indices), len(vocabulary.terms))
    return sparse.csr_array((np.concatenate(weights), np.concatenate(indices), starts), shape, np.float32)
