"""The solvers, as generators: each yields an assignment, and is sent a clause that forbids it."""

from collections.abc import Generator
from typing import Any

import numpy as np

from .._math.forest import Array
from .._math.formula import TRUE, Formula, Linear

Solutions = Generator[Array, list[int], None]


def cadical(formula: Formula) -> Solutions:
    """CaDiCaL, with python-sat's propagator for the linear constraints."""
    from pysat.solvers import Solver

    with Solver(name="cadical195") as solver:
        solver.activate_atmost()
        solver.append_formula(formula.clauses + formula.exactly_one)
        at_most_one = [Linear(group, [-1] * len(group), -1) for group in formula.exactly_one]
        for constraint in formula.linear + at_most_one:
            _add_linear(solver, constraint)
        while solver.solve():
            truth, model = np.zeros(formula.size + 1, dtype=bool), np.array(solver.get_model())
            truth[model[model > 0]] = True
            solver.add_clause((yield truth))


def _add_linear(solver: Any, constraint: Linear) -> None:
    """Add a constraint in the form that python-sat takes: positive weights, with an upper bound."""
    terms = zip(constraint.literals, constraint.weights, strict=True)
    costs = {-literal if weight > 0 else literal: abs(weight) for literal, weight in terms}
    room = sum(weight for weight in constraint.weights if weight > 0) - constraint.bound
    solver.append_formula(
        [[-literal] for literal, cost in [*costs.items(), (TRUE, 0)] if cost > room]
    )
    costs = {literal: cost for literal, cost in costs.items() if cost <= room}
    if costs and sum(costs.values()) > room:
        solver.add_atmost(list(costs), room, weights=costs)


def cp_sat(formula: Formula) -> Solutions:
    """OR-Tools' CP-SAT on one thread, led by its linear relaxation."""
    from ortools.sat.python import cp_model

    model, solver = cp_model.CpModel(), cp_model.CpSolver()
    booleans = [model.new_bool_var("") for _ in range(formula.size + 1)]

    def literals(numbers: list[int]) -> list[Any]:
        return [booleans[number] if number > 0 else ~booleans[-number] for number in numbers]

    def total(constraint: Linear) -> Any:
        return cp_model.LinearExpr.weighted_sum(literals(constraint.literals), constraint.weights)

    for clause in formula.clauses:
        model.add_bool_or(literals(clause))
    for choice in formula.exactly_one:
        model.add_exactly_one(literals(choice))
    for constraint in formula.linear:
        model.add(total(constraint) >= constraint.bound)
    settings = solver.parameters
    settings.num_workers, settings.stop_after_first_solution = 1, True
    if formula.objective:
        model.maximize(total(formula.objective))
        settings.cp_model_presolve = settings.add_lp_constraints_lazily = False
        settings.cp_model_probing_level = settings.symmetry_level = 0
        settings.linearization_level = 2
    while (status := solver.solve(model)) in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        truth = np.array(list(solver.response_proto.solution), dtype=bool)
        model.add_bool_or(literals((yield truth)))
    if status != cp_model.INFEASIBLE:  # Only that is a proof.
        raise RuntimeError(f"CP-SAT ended with {solver.status_name(status)}")
