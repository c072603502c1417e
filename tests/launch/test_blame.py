from ezpz.launch.diagnosis import RankError, is_on_most_nodes, symptom_of


def symptom(failing, said="RuntimeError: ECC error", nodes=8):
    error = RankError(1, said)
    by_node = {n: {error if n in failing else RankError(None, "")} for n in range(nodes)}
    return symptom_of(error, failing[0], by_node)


def test_a_symptom_is_the_same_whichever_of_its_nodes_fails_first():
    assert symptom([6, 7]) == symptom([7, 6])
    assert symptom([6, 7]) != symptom([6, 7], "KeyError: 'loss'")


def test_bad_neighbours_that_move_up_into_one_place_are_not_one_symptom():
    assert len({symptom([2, 3, 4]), symptom([2, 3]), symptom([2])}) == 3


def test_most_nodes_is_more_than_half_and_more_than_one():
    assert is_on_most_nodes(symptom(range(5)), 8) and not is_on_most_nodes(symptom(range(4)), 8)
    assert not is_on_most_nodes(symptom([0], nodes=1), 1)
