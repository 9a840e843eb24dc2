VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready

.PHONY: install demo test lint

install: $(READY)

demo: $(READY)
	$(BIN)/mmfruit demo

# One thread per worker. Huge pages save most of the page faults of building large networks.
test: $(READY)
	OMP_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest --numprocesses=2 --dist=loadgroup

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): setup.py .python-version $(wildcard requirements/*.txt)
	sh tools/make_venv.sh $(VENV)
	$(BIN)/python -m pip install -e ".[all,dev]"
	$(BIN)/python -m pip install --no-deps -r requirements/mmdeploy.txt
	touch $@
