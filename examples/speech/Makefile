# Spoken digits on the official split: the Fisher-kernel classifier beside Bayes' rule.
#   make -f path/to/examples/speech/Makefile DATA=recordings
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
.DELETE_ON_ERROR:

# A folder's own time does not change when a file in it is edited.
changed_since = $(if $(shell find -L "$(DATA)" -newer $(1) -print -quit 2>/dev/null),FORCE)

all: fisher.csv bayes.csv

fisher.csv: vectors.h5 classifier.h5
	fvcli predict vectors.h5 --select 'test/*' -m classifier.h5 -o $@

classifier.h5: vectors.h5
	fvcli fit-classifier $< --select 'train/*' -o $@

vectors.h5: mfcc.h5 model.h5
	fvcli encode $< -m model.h5 -o $@

model.h5: mfcc.h5
	fvcli fit-gmm $< --select 'train/*' -o $@

bayes.csv: mfcc.h5 classes.h5
	fvcli predict $< --select 'test/*' -m classes.h5 -o $@

classes.h5: mfcc.h5
	fvcli mle $< --select 'train/*' -o $@

mfcc.h5: $(call changed_since,mfcc.h5)
	python $(HERE)mfcc.py "$(or $(DATA),$(error give DATA=FOLDER))" $@

.PHONY: all FORCE
