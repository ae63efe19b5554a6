"""A plugin for runs that may be cut short: pytest itself gives the causes of failures only at the end."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-3000:]}")
