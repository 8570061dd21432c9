# Classify a folder of class folders of images, training on half of each class. It needs Pillow.
#   make -f path/to/examples/images/Makefile DATA=scene15
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
FIT ?= -k 256 --root --pca 80 --sample 256000
ENCODE ?=
SEED ?= 0
.DELETE_ON_ERROR:

predictions.csv: vectors.h5 classifier.h5 test.txt
	fvcli predict vectors.h5 --select @test.txt -m classifier.h5 -o $@

classifier.h5: vectors.h5 train.txt
	fvcli fit-classifier vectors.h5 --select @train.txt -o $@

vectors.h5: sift.h5 model.h5
	fvcli encode sift.h5 -m model.h5 $(ENCODE) -o $@

model.h5: sift.h5 train.txt
	fvcli fit-gmm sift.h5 --select @train.txt $(FIT) -o $@

train.txt test.txt: %.txt: sift.h5
	python $(HERE)split.py sift.h5 $* $(SEED) > $@

sift.h5:
	python $(HERE)dense_sift.py "$(or $(DATA),$(error give DATA=FOLDER))" $@
