/* The functions of the extension module that serve attention; _native.pyi describes them. */
#ifndef TRAINRIG_ATTENTION_BINDING_H
#define TRAINRIG_ATTENTION_BINDING_H

#include <Python.h>

#include "../isa.h"

PyObject *python_attention_kernels(PyObject *module, PyObject *unused);

/* Takes the keywords of attend(), and the instruction set that is to draw the keep bits. */
PyObject *python_attend(const Isa *mask_isa, PyObject *keywords);

#endif
