from ._method.audit import Audit as Audit
from ._method.audit import audit as audit
from ._method.mechanism import Mechanism as Mechanism
from ._method.poset import Poset as Poset
from ._method.result import LoadedRecords as LoadedRecords
from ._method.result import Plan as Plan
from ._method.result import Release as Release
