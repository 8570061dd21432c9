# Shards with make alone. It is correct under -j, and a second make does nothing.
#   make -j 4 -f path/to/examples/cluster/Makefile INPUT=descriptors.h5 SHARDS=8
SHARDS ?= 4
FIT ?= --sample 1000000
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DELETE_ON_ERROR:

# The count is in each name, so that changing SHARDS cannot pick up the parts of another run.
PARTS := $(foreach i,$(shell seq 0 $$(($(SHARDS) - 1))),part-$(i)-of-$(SHARDS).h5)

# A folder's own time does not change when a file in it is edited, or when one is added further down.
changed_since = $(if $(shell find -L $(INPUT) -newer $(1) -print -quit 2>/dev/null),FORCE)

kernel.h5: vectors.h5
	fvcli kernel $< -o $@

vectors.h5: $(PARTS)
	fvcli merge $^ -o $@

$(PARTS): part-%-of-$(SHARDS).h5: $(INPUT) model.h5
	fvcli encode $(INPUT) -m model.h5 --shard $*/$(SHARDS) --threads 1 -o $@

model.h5: $(INPUT) $(call changed_since,model.h5)
	fvcli fit-gmm $(INPUT) $(FIT) -o $@

.PHONY: FORCE
