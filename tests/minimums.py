"""Print pip's constraints that hold each of fvcli's requirements at its declared minimum"""

from importlib.metadata import requires

from packaging.requirements import Requirement

for requirement in map(Requirement, requires("fvcli")):
    for bound in requirement.specifier:
        # scikit-survival only checks the tests, and each of its versions needs one version of scikit-learn.
        if bound.operator == ">=" and requirement.name != "scikit-survival":
            print(f"{requirement.name}=={bound.version}")
