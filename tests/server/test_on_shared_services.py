"""Every call, and the audit log, with the catalog in PostgreSQL and the tables in a bucket."""

import pytest
from server import test_permissions, test_refusals
from team.places import Places

import tabsdata_lab as td

company, http = test_refusals.company, test_refusals.http
test_each_call = test_refusals.test_each_call_works_with_just_its_permissions
test_audit = test_permissions.test_the_audit_log_says_who_made_each_change


@pytest.fixture(scope="module")
def places():
    with Places() as started:
        yield started


@pytest.fixture
def lab(places):
    with td.Lab(".tdlab", **places.new("s3", "postgres")) as lab:
        yield lab
