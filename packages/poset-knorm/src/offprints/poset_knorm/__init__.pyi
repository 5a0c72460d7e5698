from ._method.audit import Audit as Audit
from ._method.audit import audit as audit
from ._method.mechanism import Mechanism as Mechanism
from ._method.mechanism import Release as Release
from ._method.plan import Plan as Plan
from ._method.poset import Poset as Poset
