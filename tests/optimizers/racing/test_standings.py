from stratagem.optimizers.racing.standings import standings


def test_a_hard_stretch_is_not_held_against_the_one_who_ran_it():
    easy, hard = [1] * 8, [1, 0] * 4
    average, far, near = standings([easy + [0] * 8, easy + hard, [*easy[1:], 0]], 16)
    assert far.strength > average.strength
    assert far.strength > near.strength  # Though its mean is the lower.


def test_only_examples_that_are_left_can_change_a_standing():
    whole, half, begun = standings([[1, 0] * 8, [0, 1] * 4, [1, None]], 16)
    assert whole.error == 0 < half.error < begun.error
