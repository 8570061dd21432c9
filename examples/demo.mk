# From descriptors to a kernel and a classifier. Items are named train/... and test/..., and have labels.
#   make -f demo.mk DATA=descriptors.h5
# It is safe under make -j, and a second make does nothing.
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DELETE_ON_ERROR:

# A folder's own time does not change when a file in it is edited, or when one is added further down.
changed_since = $(if $(shell find -L $(DATA) -newer $(1) -print -quit 2>/dev/null),FORCE)

all: classes.json kernel.npy accuracy.txt

model.h5: $(DATA) $(call changed_since,model.h5)
	fvcli fit-gmm $< --select 'train/*' -k 16 --root --pca 32 -o $@

vectors.h5: $(DATA) model.h5
	fvcli encode $< -m model.h5 -o $@

kernel.npy: vectors.h5
	fvcli kernel $< -o $@

classes.json: $(DATA) $(call changed_since,classes.json)
	fvcli mle $< --select 'train/*' -o $@

classifier.h5: vectors.h5
	fvcli fit-classifier $< --select 'train/*' -o $@

# The accuracy on the held-out items comes on standard error.
accuracy.txt: vectors.h5 classifier.h5
	fvcli predict $< --select 'test/*' -m classifier.h5 -o predictions.csv 2>&1 | tee $@

.PHONY: all FORCE
