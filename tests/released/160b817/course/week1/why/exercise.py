from mlckit.grading import Spec

SPEC = Spec(
    format=1,
    kind="written",
    title="Why tile?",
    statement="In a few sentences, say why tiling can make a matrix product faster.",
    value_points=5,  # the most that you can give
)
