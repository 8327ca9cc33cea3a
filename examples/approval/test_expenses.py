"""These need no worker, and do not wait three days."""

import pytest
from expenses import Claim, Payment, Receipt, expense, notify, transfer

from pgflowq import Fail
from pgflowq.testing import assert_enqueued, context, run

CLAIM = Claim(employee="me", receipts=[Receipt(what="meal", cents=6400)])


def test_an_approved_claim_is_paid(pgflowq_database):
    finished = run(expense, CLAIM, mocks={"decision": {"approved": True}, transfer: "by cheque"})
    assert finished.get() == {"outcome": "paid by cheque"}
    assert_enqueued(notify, {"to": "manager"})


def test_a_refused_claim_is_not_paid(pgflowq_database):
    finished = run(expense, CLAIM, mocks={"decision": {"approved": False}})
    assert finished.get() == {"outcome": "refused"}
    assert finished.steps()["pay"].status == "skipped"


def test_a_claim_lapses(pgflowq_database):
    assert run(expense, CLAIM).get() == {"outcome": "nobody decided in time"}


def test_the_employee_hears_of_a_bad_receipt(pgflowq_database):
    with pytest.raises(Fail, match="fines"):
        run(expense, Claim(employee="me", receipts=[Receipt(what="fine", cents=3000)]))
    assert_enqueued(notify, {"to": "me"})


def test_the_employee_hears_that_the_bank_is_down(pgflowq_database):
    started = expense.start(CLAIM)
    with pytest.raises(ConnectionError):
        run(started, mocks={transfer: ConnectionError, "decision": {"approved": True}})
    assert started.steps()["tell_employee"].status == "completed"


def test_a_transfer_says_what_it_paid():
    assert transfer(context(), Payment(payee="me", cents=5)) == "5 cents to me"
