from ._audit import Audit as Audit
from ._audit import audit as audit
from ._mechanism import Mechanism as Mechanism
from ._mechanism import Release as Release
from ._plan import Plan as Plan
from ._poset import Poset as Poset
