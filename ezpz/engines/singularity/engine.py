"""SingularityCE, which takes Apptainer's commands."""

from ezpz.engines.apptainer.engine import Apptainer
from ezpz.engines.spec import Bind, Spec


class Singularity(Apptainer):
    name = "singularity"
    preference = 20
    substitutes = ()

    def argv(self, spec: Spec) -> list[str]:
        # It shows the working directory only if the image has a folder of that name.
        shown = {"/tmp", "/var/tmp", *(bind.inside or bind.source for bind in spec.binds)}
        usual = [Bind(path) for path in spec.usual_folders if path not in shown]
        return super().argv(spec._replace(binds=[*usual, *spec.binds]))


ENGINE = Singularity
